"""Makes a folder on the shared filesystem for each claim, and removes it as the volume's reclaim policy says."""

from pathlib import Path

from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.controllers import events
from hpk.controllers.admission import PROVISIONED_BY
from hpk.kube.api import STRATEGIC, Api, ApiError, path_of
from hpk.state.volumes import Volumes

NAME = "hpk.io/shared-folder"
WANTED_FROM = "volume.kubernetes.io/storage-provisioner"  # the controller manager sets it once no volume fits
FINALIZER = "hpk.io/remove-folder"  # so that deleting a volume before its claim does not strand the folder


class Provisioner:
    def __init__(self, api: Api, volumes: Volumes, place: Path) -> None:
        self._api, self._volumes, self._place = api, volumes, place

    async def provision(self, claim: Json) -> None:
        meta, spec = claim["metadata"], claim["spec"]
        if (
            meta.get("annotations", {}).get(WANTED_FROM) != NAME
            or spec.get("volumeName")
            or "deletionTimestamp" in meta
        ):
            return
        unsupported = [f"spec.{key}" for key in ("selector", "dataSource", "dataSourceRef") if spec.get(key)]
        unsupported += ["spec.volumeMode Block"] if spec.get("volumeMode") == "Block" else []
        if unsupported:
            message = f"hpk's volumes are new, empty folders, so it cannot honour {unsupported[0]}"
            await events.emit(self._api, "PersistentVolumeClaim", claim, "ProvisioningFailed", message)
            return
        class_name = spec.get("storageClassName") or meta["annotations"].get("volume.beta.kubernetes.io/storage-class")
        storage_class = await self._api.request("GET", path_of("storage.k8s.io/v1/storageclasses", name=class_name))
        try:
            path = await in_thread(self._volumes.create, f"pvc-{meta['uid']}", self._place)
        except OSError as error:
            await events.emit(
                self._api, "PersistentVolumeClaim", claim, "ProvisioningFailed", f"{error}; see volumes.folder"
            )
            raise
        try:
            await self._api.request("POST", path_of("persistentvolumes"), _volume(claim, storage_class, path))
        except ApiError as error:
            if error.status != 409:
                raise

    async def reclaim(self, volume: Json) -> None:
        meta, phase = volume["metadata"], volume.get("status", {}).get("phase")
        path, leaving = path_of("persistentvolumes", name=meta["name"]), "deletionTimestamp" in meta
        if FINALIZER not in meta.get("finalizers", ()):
            return
        if phase == "Released" and volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete":
            try:
                await in_thread(self._volumes.remove, meta["name"])
            except OSError as error:
                await events.emit(self._api, "PersistentVolume", volume, "VolumeFailedDelete", str(error))
                raise
            if not leaving:
                await self._api.request("DELETE", path, {"preconditions": {"uid": meta["uid"]}})
                return
        if leaving and phase != "Bound":
            patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [FINALIZER]}}
            await self._api.request("PATCH", path, patch, content_type=STRATEGIC)


def _volume(claim: Json, storage_class: Json, path: Path) -> Json:
    holder = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
    return {
        "metadata": {"name": path.name, "annotations": {PROVISIONED_BY: NAME}, "finalizers": [FINALIZER]},
        "spec": {
            "hostPath": {"path": str(path), "type": "Directory"},
            "capacity": {"storage": claim["spec"]["resources"]["requests"]["storage"]},
            "accessModes": claim["spec"]["accessModes"],
            "storageClassName": storage_class["metadata"]["name"],
            "persistentVolumeReclaimPolicy": storage_class["reclaimPolicy"],
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", **holder},
        },
    }
