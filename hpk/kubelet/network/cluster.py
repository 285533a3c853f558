"""The kubelet's one handle on the pod network."""

import asyncio
import dataclasses
import logging
from collections.abc import Iterable

from hpk.base import records
from hpk.base.addresses import nth
from hpk.base.records import Json
from hpk.base.threads import in_thread
from hpk.kubelet.dependencies import Dependencies
from hpk.kubelet.network import addresses, planning
from hpk.kubelet.network.directory import NOTHING, DirectoryPublisher, Members, read_entries
from hpk.kubelet.network.frontends import Frontends
from hpk.kubelet.network.proxy import NetworkProxy
from hpk.kubelet.network.services import HomeEndpoints, Names, Services, cluster_ip_of
from hpk.model.messages import Disconnected, EntryWanted, MemberJoin, MemberWelcome, Message
from hpk.model.network import API_NAME, AgentContact, DirectoryEntry, NetworkPlan
from hpk.model.policy import PodIdentity, identity_of, policy_for
from hpk.model.report import Report
from hpk.podnet.modes.choice import Finding, remember
from hpk.podnet.protocol import HOSTS, MEMBER_NAMES, NODES, SHELL

log = logging.getLogger(__name__)

INHERITANCE = 120  # seconds for running pods and shells to be heard from, after a restart
HOSTS_PAUSE = 0.2


class ClusterNetwork:
    def __init__(self, deps: Dependencies) -> None:
        self._deps, self._info = deps, deps.info
        self._publisher = DirectoryPublisher(deps.folder.network, deps.links)
        self._members = Members(self._info.settings.network.pod_cidr, self._publisher)
        self._pod_names: dict[str, Names] = {}  # by UID, of pods that have no address of ours
        self._member_names: dict[str, Names] = {}  # by UID
        self._nodes: set[str] = set()
        self._hosts_stale = asyncio.Event()
        self._hosts_wanted = False  # The list of all names costs time, and most overlay clusters never need it.
        self._finding: Finding | None = None
        self._storing_finding = asyncio.Lock()

    async def start(self) -> None:
        deps = self._deps
        self._namespaces = deps.informer("namespaces")
        self._policies = deps.informer("networking.k8s.io/v1/networkpolicies")
        services, slices = deps.informer("services"), deps.informer("discovery.k8s.io/v1/endpointslices")
        self._publisher.inherit(await in_thread(read_entries, deps.folder.network))
        for informer in (self._namespaces, self._policies, services, slices):
            await informer.synced.wait()
        api = services.get("default", "kubernetes")
        api_ip = cluster_ip_of(api) if api else nth(self._info.settings.network.service_cidr, 1)
        self._common = planning.cluster_plan(self._info, api_ip)
        if self._info.joined:
            slices.listen(HomeEndpoints(self._info.settings.node.name, self._common.pod_cidr, self._publisher).on_slice)
        self._services = Services(services, slices, self._publisher, self._hosts_stale.set)
        frontends = Frontends(self._publisher)
        services.listen(frontends.on_service)
        deps.pods.listen(frontends.on_pod)
        deps.links.subscribe(self._on_message)
        deps.spawn(self._publisher.write_files())
        deps.spawn(self._keep_hosts())
        deps.spawn(addresses.keep(deps.folder.addresses, self._members))
        asyncio.get_running_loop().call_later(INHERITANCE, self._publisher.drop_inherited)
        if self._common.mode != "overlay":
            self._ensure_hosts()
        await NetworkProxy(deps, self._publisher, self._members, self._services).start()

    def plan_for(self, pod: Json, previous: NetworkPlan | None, nodes: int = 1) -> NetworkPlan:
        """`nodes` is how many of the job's nodes join the pod network. Raises RefusedError."""
        spec, uid = pod["spec"], pod["metadata"]["uid"]
        host_network, namespace = bool(spec.get("hostNetwork")), self._namespace(pod["metadata"]["namespace"])
        plan = dataclasses.replace(
            self._common,
            mode=previous.mode if previous else "host" if host_network else self._common.mode,
            host_network=host_network,
            fast_path=previous.fast_path if previous else planning.fast_path_of(pod, namespace, self._common.fast_path),
            subdomain=spec.get("subdomain", ""),
            aliases=planning.aliases_of(spec),
            dns=planning.dns_of(spec),
        )
        if plan.mode != "overlay":
            self._ensure_hosts()
            # On the node's network, the fast path only serves to reach the overlay.
            return plan if self._common.mode == "overlay" else dataclasses.replace(plan, fast_path=False)
        if previous:
            self.adopt(uid, previous)
        ips = self._members.assign(uid, nodes)
        identity = identity_of(pod, namespace["labels"])
        self._members.identify(uid, identity)
        if len(ips) > 1:
            self._name_members(pod, ips)
        policy = policy_for(identity, self._policies.objects.values(), plan.policy.outside)
        return dataclasses.replace(plan, ip=ips[0], member_ips=ips if len(ips) > 1 else (), policy=policy)

    def adopt(self, uid: str, plan: NetworkPlan) -> None:
        if plan.ip:
            self._members.adopt(uid, plan.member_ips or (plan.ip,))

    async def reserve(self, uids: Iterable[str]) -> None:
        """Hold the addresses of pods whose plans have not been read. Call it before any pod is planned."""
        pods = (pod for pod in self._deps.pods.objects.values() if not pod["spec"].get("hostNetwork"))
        shown = {pod["metadata"]["uid"]: pod.get("status", {}).get("podIP", "") for pod in pods}
        if self._common.mode == "overlay":
            await addresses.reserve(
                self._deps.folder.addresses, self._members, {uid: shown.get(uid, "") for uid in uids}
            )

    def api_address(self, plan: NetworkPlan) -> tuple[str, int]:
        if plan.mode == "overlay":
            return plan.api_ip, 443
        # The home cluster's certificate knows this name, but not the address of the tunnel.
        return API_NAME if self._info.joined else self._info.address, self._info.ports.apiserver

    def observe(self, uid: str, report: Report) -> None:
        contact = records.loads(AgentContact, report.network.encode()) if report.network else AgentContact()
        if report.host_ip and report.host_ip not in self._nodes:
            self._nodes.add(report.host_ip)
            self._publisher.publish(NODES, DirectoryEntry(names={NODES: tuple(sorted(self._nodes))}))
        if contact.port:
            self._members.locate(uid, 0, contact)
        elif report.pod_ip and uid not in self._pod_names and (known := self._deps.known.get(uid)):
            name = f"{report.pod_ip.replace('.', '-')}.{known.pod['metadata']['namespace']}.pod"
            self._pod_names[uid] = {name: (report.pod_ip,)}
            self._hosts_stale.set()
            if self._common.mode == "cni" and report.pod_ip != report.host_ip:  # This host may have no route there.
                self._members.adopt(uid, (report.pod_ip,))
        if contact.port or contact.no_overlay:
            self._keep_finding(Finding(report.node, contact.no_overlay))

    def vacate(self, uid: str) -> None:
        """The pod is between two jobs. It keeps the addresses that hpk gave it, and loses those that a node did."""
        if self._common.mode == "overlay" and uid not in self._pod_names:
            self._members.vacate(uid)
        else:
            self.release(uid)

    def release(self, uid: str) -> None:
        """Free a pod's addresses and withdraw its entries, also those that the last kubelet published."""
        freed = set(self._members.release(uid))
        if self._pod_names.pop(uid, None):
            self._hosts_stale.set()
        self._member_names.pop(uid, None)
        if len(freed) > 1 and (names := self._publisher.entries.get(MEMBER_NAMES, NOTHING).names):
            left = {name: ips for name, ips in names.items() if freed.isdisjoint(ips)}
            self._publisher.publish(MEMBER_NAMES, DirectoryEntry(names=left))

    def _namespace(self, name: str) -> Json:
        """Returns its metadata. A shell may name a Namespace that is not in the cache."""
        known: Json = (self._namespaces.get("", name) or {}).get("metadata", {})
        return {"labels": {"kubernetes.io/metadata.name": name}} | known

    def _name_members(self, pod: Json, ips: tuple[str, ...]) -> None:
        domain = f"{pod['metadata']['name']}.{pod['metadata']['namespace']}.svc"
        names: Names = {f"pod{index}.{domain}": (ip,) for index, ip in enumerate(ips)}
        self._member_names[pod["metadata"]["uid"]] = names | {domain: ips}
        self._publisher.publish(MEMBER_NAMES, DirectoryEntry(names=_merged(self._member_names)))

    def _name_shell(self, shell: str, names: Names) -> None:
        """Without names, withdraw those that it has."""
        in_overlay = self._common.mode == "overlay"
        known = self._member_names if in_overlay else self._pod_names
        if names:
            known[shell] = names
        elif not known.pop(shell, None):
            return
        if in_overlay:
            self._publisher.publish(MEMBER_NAMES, DirectoryEntry(names=_merged(known)))
        else:
            self._hosts_stale.set()

    def _keep_finding(self, finding: Finding) -> None:
        """Keep the first finding of this run. One node that allows the overlay outweighs those that do not."""
        if self._finding and (finding.obstacle or not self._finding.obstacle):
            return
        self._finding = finding
        self._deps.spawn(self._store_finding(finding))

    async def _store_finding(self, finding: Finding) -> None:
        try:
            async with self._storing_finding:
                await in_thread(remember, self._deps.folder, finding)
        except OSError as error:
            log.warning("cannot record what node %s allows: %s", finding.node, error)

    def _on_message(self, sender: str, message: Message) -> None:
        if message == EntryWanted(HOSTS):
            self._ensure_hosts()
        elif isinstance(message, MemberJoin):
            self._join(sender, message)
        elif isinstance(message, Disconnected) and sender.startswith(SHELL):
            self._members.release(sender)
            self._name_shell(sender, {})
        self._publisher.receive(sender, message)

    def _join(self, sender: str, message: MemberJoin) -> None:
        """A further node of a parallel job says where it is. A shell first asks for a plan, and then does the same."""
        owner, _, index = sender.partition(".")
        if sender.startswith(SHELL) and message.namespace is not None:
            if message.ip and message.ip not in self._members.owners:
                self._members.adopt(owner, (message.ip,))
            (ip,) = self._members.assign(owner, 1)
            self._members.identify(
                owner, PodIdentity(message.namespace, {}, self._namespace(message.namespace)["labels"])
            )
            plan = dataclasses.replace(self._common, ip=ip, fast_path=False, may_fall_back=False)
            if plan.mode != "overlay":
                plan = dataclasses.replace(plan, mode="host", host_network=True)
            self._deps.links.send(sender, MemberWelcome(plan))
            if message.ip and message.names:
                address = ip if plan.mode == "overlay" else message.ip
                self._name_shell(sender, {f"{name}.{message.namespace}.svc": (address,) for name in message.names})
        if message.contact:
            self._members.locate(owner, int(index or 0), records.loads(AgentContact, message.contact.encode()))

    def _ensure_hosts(self) -> None:
        if not self._hosts_wanted:
            self._hosts_wanted = True
            self._publish_hosts()

    def _publish_hosts(self) -> None:
        unreachable = self._common.pod_cidr if self._common.mode == "overlay" else ""
        names = self._services.names(unreachable) | _merged(self._pod_names)
        self._publisher.publish(HOSTS, DirectoryEntry(names=names | {API_NAME: (self._info.address,)}))

    async def _keep_hosts(self) -> None:
        while await self._hosts_stale.wait():
            self._hosts_stale.clear()
            if self._hosts_wanted:
                self._publish_hosts()
                await asyncio.sleep(HOSTS_PAUSE)


def _merged(groups: dict[str, Names]) -> Names:
    """A name that several have, as the shells of one job do, leads to them all."""
    merged: dict[str, dict[str, None]] = {}
    for names in groups.values():
        for name, ips in names.items():
            merged.setdefault(name, {}).update(dict.fromkeys(ips))
    return {name: tuple(ips) for name, ips in merged.items()}
