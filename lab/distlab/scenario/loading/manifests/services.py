"""The names that the cluster's DNS gives to pods."""

from __future__ import annotations

from distlab.scenario.loading.manifests.drafts import DraftPod, Service, Workload
from distlab.scenario.loading.manifests.objects import Manifest

CLUSTER_DOMAIN = "svc.cluster.local"


def services_of(manifest: Manifest, workload: Workload) -> list[Service]:
    """The operator's, the manifest's, and those that the pods count on finding in the cluster."""
    services = list(workload.services)
    for entry in manifest.of_kind("Service"):
        service = Service(entry["metadata"]["name"].host_name(), entry["spec"]["selector"].text_map())
        # The operator makes one only if there is none of that name.
        services = [*(each for each in services if each.name != service.name), service]
        if entry["spec"]["clusterIP"].text() != "None" and any(map(service.selects, workload.pods)):
            message = f"the Service {service.name} is taken as headless: it has no address of its own, and maps no port"
            manifest.note_gap(entry, message, f"{service.name.upper().replace('-', '_')}_SERVICE_")
    for pod in workload.pods:
        if pod.subdomain and all(each.name != pod.subdomain for each in services):
            message = (
                f"the Service {pod.subdomain} is not in the manifest, and is taken to exist; the pods' names need it"
            )
            manifest.note_gap(pod.template.spec["subdomain"], message)
            services.append(Service(pod.subdomain, {}))
    return services


def names_of(manifest: Manifest, pod: DraftPod, services: list[Service]) -> list[str]:
    """Each full name, and then what the search domains make enough."""
    assumed = {each.name for each in services if not each.selector} - {
        each["metadata"]["name"].text() for each in manifest.of_kind("Service")
    }
    selecting = [each.name for each in services if each.selects(pod) or each.name in assumed & {pod.subdomain}]
    own = [f"{pod.hostname}.{pod.subdomain}"] if pod.subdomain in selecting else []
    searched = [f"{manifest.namespace}.{CLUSTER_DOMAIN}", CLUSTER_DOMAIN, "cluster.local"]
    searched += [each.rstrip(".") for each in pod.template.spec["dnsConfig"]["searches"].texts()]
    full = [f"{name}.{manifest.namespace}.{CLUSTER_DOMAIN}" for name in (*own, *selecting)]
    return list(dict.fromkeys([*full, *(name.removesuffix(f".{domain}") for name in full for domain in searched)]))
