"""PySpark from PyPI on Debian's Java, laid out and started as Spark's own image is."""

from tests.images.build import image
from tests.images.root import Root

ENTRYPOINT = """\
#!/bin/bash
set -e
role=$1
shift
case $role in
driver)
    exec spark-submit --deploy-mode client --conf "spark.driver.bindAddress=$SPARK_DRIVER_BIND_ADDRESS" "$@" ;;
executor)
    options=()
    for name in $(printf '%s\\n' "${!SPARK_JAVA_OPT_@}" | sort -t_ -k4 -n); do options+=("${!name}"); done
    exec java "${options[@]}" "-Xmx$SPARK_EXECUTOR_MEMORY" -cp "$SPARK_CONF_DIR:$SPARK_HOME/jars/*" \\
        org.apache.spark.scheduler.cluster.k8s.KubernetesExecutorBackend \\
        --driver-url "$SPARK_DRIVER_URL" --executor-id "$SPARK_EXECUTOR_ID" --cores "$SPARK_EXECUTOR_CORES" \\
        --app-id "$SPARK_APPLICATION_ID" --hostname "$SPARK_EXECUTOR_POD_IP" \\
        --resourceProfileId "$SPARK_RESOURCE_PROFILE_ID" --podName "$SPARK_EXECUTOR_POD_NAME" ;;
*) exec "$role" "$@" ;;
esac
"""


@image(
    "apache/spark:4.3.0",
    Entrypoint=["/opt/entrypoint.sh"],
    Env=["SPARK_HOME=/opt/spark"],
    User="spark",
    WorkingDir="/opt/spark/work-dir",
)
def spark(root: Root) -> None:
    root.python("pyspark", warm="import pyspark")
    root.debian("default-jre-headless", "bash", "coreutils", without=["ca-certificates", "libcups", "libnss3"])
    home = next(root.path.glob("usr/local/lib/python*/dist-packages/pyspark"))
    java = next(root.path.glob("usr/lib/jvm/java-*/bin/java"))
    root.link("/opt/spark", f"/{home.relative_to(root.path)}")
    root.link("/usr/local/bin/java", f"/{java.relative_to(root.path)}")
    root.link("/usr/local/bin/spark-submit", "/opt/spark/bin/spark-submit")
    (home / "work-dir").mkdir()
    root.user("spark", 185)
    root.write("/opt/entrypoint.sh", ENTRYPOINT, 0o755)
