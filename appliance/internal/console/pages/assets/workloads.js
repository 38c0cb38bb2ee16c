// What runs in a cluster, and where that is reached.
import { poll } from "./app.js";
import { h, live } from "./dom.js";
import { deleteJobButton, jobForm } from "./job.js";
import { badge, button, code, empty, link, section, stateOf, table, when } from "./widgets.js";

const named = (object) => [object.name, h("small", `${object.kind} in ${object.namespace}`)];

export function workloadSections(signal, state, cluster) {
  const { call } = state.about(cluster), now = () => state.clusters.has(cluster) && stateOf(state.clusters.get(cluster));
  const jobs = live((all) => all && table(all.jobs?.sort((a, b) => b.createdAt.localeCompare(a.createdAt)), {
    Job: (job) => [link(job.name, "clusters", cluster, "jobs", job.namespace, job.name), job.namespace !== "default" && h("small", "in " + job.namespace)],
    State: (job) => badge(job.phase),
    Created: (job) => when(job.createdAt),
    "": (job) => deleteJobButton(state, cluster, job, load),
  }, "There is no Job. Run one below."));
  const workloads = live((all) => {
    if (!all) return now() === "Sleeping" ? [empty("The cluster sleeps."), h("div.row", button("Wake it", load))] : empty("They show while the cluster runs.");
    return [
      table(all.workloads, { Workload: named, Pods: (one) => `${one.ready} of ${one.wanted} ready`, Created: (one) => when(one.createdAt) },
        "There is no Deployment, StatefulSet or DaemonSet. Install one with kubectl or Helm."),
      all.addresses && table(all.addresses, {
        "Reached by": named,
        Hosts: (one) => one.hosts?.map((host) => h("div", code(host))),
        Address: (one) => one.at?.map((at) => h("div", code(at))) ?? ["It is not served. Ask the operator, unless its Events say why: ", code(`kubectl describe ${one.kind.toLowerCase()} ${one.name} -n ${one.namespace}`)],
      }),
      all.cut && h("small", "The cluster has more than is shown here. List the rest with kubectl."),
    ];
  });
  const show = (all) => [jobs, workloads].forEach((part) => part.update(all));
  const load = async () => show(await call("GET", "/api/workloads", { name: cluster }));
  // A look would wake a cluster that sleeps. One that has just stopped answers 409.
  state.known.then(() => poll(signal, 3, () => (now() === "Ready" ? load().catch((error) => (error.status === 409 ? show() : Promise.reject(error))) : show())));
  return [section("Workloads", workloads), section("Jobs", jobs, jobForm(state, cluster))];
}
