"""POST /predict takes rows of four measurements in centimetres, and names each flower's species."""

import joblib
from fastapi import FastAPI

app = FastAPI()
model = joblib.load("/model/iris.joblib")


@app.get("/ready")
def ready() -> bool:
    return True


@app.post("/predict")
def predict(rows: list[tuple[float, float, float, float]]) -> list[str]:
    return model.predict(rows).tolist() if rows else []
