image: kopf:example # any image with Python and kopf
