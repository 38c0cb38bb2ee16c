// Running a Job, reading its log, and ending it.
import { poll } from "./app.js";
import { namePattern } from "./clusters.js";
import { h, live } from "./dom.js";
import { nodesSection } from "./nodes.js";
import { area, badge, button, confirm, empty, facts, field, form, link, logView, problem, section, when } from "./widgets.js";

const hasEnded = (job) => ["Succeeded", "Failed"].includes(job.phase);

export function jobForm(state, cluster) {
  const run = async ({ job: name, image, args }) => {
    await state.about(cluster).call("POST", "/api/jobs", { cluster, name, image: image.trim(), args: args.split(/\r?\n/).filter(Boolean) });
    location.hash = `#/clusters/${cluster}/jobs/default/${name}`;
  };
  return form("Run", run,
    field("Name", { name: "job", value: "job-" + Date.now().toString(36).slice(-5), required: true, ...namePattern }),
    field("Image", { name: "image", value: "busybox", required: true }),
    area("Arguments", { name: "args" }, "echo\nhello", "One on each line"));
}

export function deleteJobButton(state, cluster, job, done) {
  const { namespace, name } = job, verb = hasEnded(job) ? "Delete" : "Stop";
  const remove = async () => {
    if (!await confirm(`${verb} Job ${name}?`, "The Job is deleted, with its pods and their logs.", `${verb} the Job`)) return;
    await state.about(cluster).call("DELETE", "/api/jobs", { cluster, namespace, name });
    await done();
  };
  return button(verb + " Job", remove, { style: "danger", about: `${namespace}/${name}` });
}

// explain says in plain words why a container does not run, if it is one of the usual mistakes.
function explain({ image, reason, message = "" }) {
  const program = message.match(/exec: "(.*?)": (executable file not found|stat .*no such file)/)?.[1];
  if (program?.includes(" ")) return `The image has no program called "${program}". Put each argument on a line of its own, and run it again.`;
  if (program) return `The image has no program called "${program}". Correct the first argument, and run it again.`;
  const pull = `The image ${image} cannot be pulled. Check its name, its tag and that it is public. Then stop this Job, and run it again.`;
  return {
    ErrImagePull: pull,
    ImagePullBackOff: pull,
    InvalidImageName: `${image} is not the name of an image. Stop this Job, and run it again with a name such as busybox:1.37.`,
    OOMKilled: "It ran out of memory. Run it with kubectl, and have it request more.",
  }[reason];
}

function problems(job) {
  const explained = job.pods.at(-1)?.containers.filter(explain) ?? [];
  if (explained.length > 0) return explained.map((container) => [problem(explain(container)), h("small", container.message)]);
  return job.conditions.filter((c) => c.type === "Failed" && c.status === "True").map((c) => problem(`${c.message}. Read its log, and run it again under a new name.`));
}

const describe = ({ state, reason, exitCode }) => (exitCode === undefined ? reason ?? state.toLowerCase() : `exit code ${exitCode}`);

function logOf(job) {
  const containers = job.pods.flatMap((pod) => pod.containers);
  const text = containers.map((c) => (c.logCut ? "[The log is cut. This is its end.]\n" : "") + (c.log ?? "") + (c.logError ? `[The log cannot be read: ${c.logError}]\n` : "")).join("");
  if (text || !hasEnded(job)) return text || "Nothing yet. The log shows here once the Job writes one.";
  return containers.length > 0 ? "It wrote nothing." : "Its pod has gone, and its log was not kept.";
}

export function jobPage(signal, state, cluster, namespace, name) {
  const back = () => (location.hash = "#/clusters/" + cluster);
  const mark = live((job) => job && badge(job.phase));
  const summary = live((job, fault) => (fault ? empty(fault.message, " Go back to ", link(cluster, "clusters", cluster), ".") : [
    problems(job),
    facts({
      Cluster: link(cluster, "clusters", cluster),
      Started: when(job.startTime),
      Finished: when(job.completionTime),
      Pods: job.pods.length === 0 ? "None" : job.pods.map((pod) =>
        h("div", `${pod.name}: `, pod.node ? pod.containers.map(describe).join(", ") : "waiting for a node", pod.kept && h("small", "Its node has been given back."))),
    }),
    h("div.row", deleteJobButton(state, cluster, job, back)),
  ]));
  const log = logView("Log"), logSection = section("Log", log);
  const show = (job, fault) => {
    mark.update(job);
    summary.update(job, fault);
    if (!(logSection.hidden = !job)) log.show(logOf(job));
  };
  const { query } = state.about(cluster);
  state.known.then(() => poll(signal, 2, () => query("getJob", { cluster, namespace, name, tailLines: 1000 })
    .then(show, (error) => ([400, 404, 409, 410].includes(error.status) ? show(null, error) : Promise.reject(error)))));
  return [h("div.row", h("h1", "Job " + name), h("span", { role: "status" }, mark)), h("section", summary), logSection, nodesSection(signal, state, cluster)];
}
