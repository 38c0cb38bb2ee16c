// Running a Job, and reading its log.
import { poll } from "./app.js";
import { namePattern } from "./clusters.js";
import { h, live } from "./dom.js";
import { nodesSection } from "./nodes.js";
import { procedure, query } from "./watch.js";
import { area, badge, empty, facts, field, form, link, logView, problem, section, when } from "./widgets.js";

const namespace = "default";

export function jobForm(cluster) {
  const run = async ({ job: name, image, args }) => {
    const container = { name: "job", image: image.trim(), imagePullPolicy: "IfNotPresent", args: args.split(/\r?\n/).filter(Boolean) };
    const spec = { backoffLimit: 0, ttlSecondsAfterFinished: 86400, template: { spec: { restartPolicy: "Never", containers: [container] } } };
    await procedure("kubectlApplyServerSide", { cluster, manifest: { apiVersion: "batch/v1", kind: "Job", metadata: { name, namespace }, spec } });
    location.hash = `#/clusters/${cluster}/jobs/${name}`;
  };
  return form("Run", run,
    field("Name", { name: "job", value: "job-" + Date.now().toString(36).slice(-5), required: true, ...namePattern }),
    field("Image", { name: "image", value: "busybox", required: true }),
    area("Arguments", { name: "args" }, "echo\nhello", "One on each line"));
}

export function jobPage(signal, state, cluster, name) {
  const mark = live((job) => badge(job.phase));
  const summary = live((job, fault) => fault ?? [
    job.conditions.filter((c) => c.type === "Failed" && c.status === "True").map((c) => problem(`${c.message}. Read its log, and run it again under a new name.`)),
    facts({
      Cluster: link(cluster, "clusters", cluster),
      Started: when(job.startTime),
      Finished: when(job.completionTime),
      Pods: job.pods.length === 0 ? "None yet" : job.pods.map((pod) => h("div", `${pod.name}: `, pod.node ? pod.containers.map(describe).join(", ") : "waiting for a node")),
    }),
  ]);
  const log = logView("Log");
  poll(signal, 2, async () => {
    const job = await query("getJob", { cluster, namespace, name, tailLines: 1000 }).catch((error) => {
      if (error.status !== 404 && error.status !== 409) throw error;
      summary.update(null, empty(error.message, " Go back to ", link(cluster, "clusters", cluster), "."));
    });
    if (!job) return true;
    mark.update(job);
    summary.update(job);
    const containers = job.pods.flatMap((pod) => pod.containers), ended = ["Succeeded", "Failed"].includes(job.phase);
    log.show(containers.map((c) => c.log ?? c.logError ?? "").join("") || (ended ? "It wrote nothing." : "Nothing yet. The log shows here once the Job runs."));
    return ended && containers.every((c) => !c.logError);
  });
  return [
    h("div.row", h("h1", "Job " + name), h("span", { role: "status" }, mark)),
    h("section", summary),
    section("Log", log, h("small", "The log is on the node, and goes when the node is given back.")),
    nodesSection(signal, state, cluster),
  ];
}

const describe = ({ state, reason, exitCode }) => (exitCode === undefined ? reason ?? state.toLowerCase() : `exit code ${exitCode}`);
