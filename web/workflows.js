// Ties jobs to the workflows that queued them, by a name that the server is told of whenever it changes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { post } from "./server.js";

// The frontend has no event for a change of tab, and loads the graph before it changes the active workflow.
const MS_BETWEEN_LOOKS = 250;

const names = new WeakMap();
const ownJobIds = new WeakMap();
let lastRequest = Promise.resolve();

/** One after another, so that none overtakes a change of name. Gives nothing if it fails. */
function ask(route, body) {
  return (lastRequest = lastRequest.then(() => post(`outcomes/${route}`, body)).catch(console.warn));
}

export function activeWorkflow() {
  return app.extensionManager.workflow.activeWorkflow;
}

/** It must be the same after a reload. Copies share an id, and unsaved workflows take each other's paths in turn. */
function nameOf(workflow) {
  if (!workflow) return "";
  const name = [api.user, workflow.path, workflow.isTemporary ? workflow.activeState?.id : "saved"].join(" ");
  const before = names.get(workflow) ?? name;
  names.set(workflow, name);
  if (name !== before) ask("copy", { workflow: before, to: name, keep: false });
  return name;
}

/** A job stays its workflow's once it was seen to be, since snapshots go on giving a former name for a while. */
export function cameFrom(job, workflow) {
  if (job.workflows.includes(nameOf(workflow))) ownJobIds.set(workflow, job.id);
  return ownJobIds.get(workflow) === job.id;
}

export async function linesOf(workflow) {
  return (await ask("list", { workflow: nameOf(workflow) }))?.lines;
}

/** Also of its name, once the server knows that. */
export function onChangeOfWorkflow(listener) {
  let name;
  setInterval(() => {
    if (name === nameOf(activeWorkflow())) return;
    name = nameOf(activeWorkflow());
    lastRequest.then(() => listener());
  }, MS_BETWEEN_LOOKS);
}

/** A workflow can be renamed while it is in the background or closed, and Save As goes on in a new one. */
export function followNames() {
  const store = app.extensionManager.workflow;
  // An action may pass the bare object, and elsewhere we see Vue's proxy of it.
  const inStore = ({ path }) => store.getWorkflowByPath(path);
  store.$onAction(({ name: action, args: [workflow], after }) => {
    if (!["renameWorkflow", "saveWorkflow", "saveAs"].includes(action)) return;
    nameOf(inStore(workflow));
    after((result) => {
      const name = nameOf(inStore(workflow));
      if (action !== "saveAs") return;
      ownJobIds.set(inStore(result), ownJobIds.get(inStore(workflow)));
      ask("copy", { workflow: name, to: nameOf(inStore(result)), keep: true });
    });
  });
}

export function claimQueuedJobs(afterwards) {
  let queueing;
  api.addEventListener("promptQueueing", () => (queueing = activeWorkflow())); // Older frontends lack it.
  api.addEventListener("promptQueued", () => {
    ask("claim", { client_id: api.clientId, workflow: nameOf(queueing ?? activeWorkflow()) }).then(afterwards);
  });
}
