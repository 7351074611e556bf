import { api } from "../../scripts/api.js";
import { apply, obstacleTo } from "./apply.js";
import { swatch } from "./bars.js";
import { button, element, Part } from "./dom.js";
import { kindName, size, time } from "./format.js";
import { changeSetting } from "./settings.js";
import { activeWorkflow, cameFrom, onChangeOfWorkflow } from "./workflows.js";

const PHASES = ["reading", "waiting", "computing"];

function unbroken(text) {
  return text.replaceAll(" ", "\u00a0");
}

function row(run, jobSeconds) {
  const percent = (seconds) => `${(100 * seconds) / (jobSeconds || 1)}%`;
  const other = Math.max(0, run.seconds - PHASES.reduce((sum, phase) => sum + run[phase], 0));
  const segment = ([phase, seconds]) =>
    element("span", { class: `spillway-${phase}`, style: `flex-grow: ${(1000 * seconds) / (run.seconds || 1)}` });
  const segments = [...PHASES.map((phase) => [phase, run[phase]]), ["other", other]].map(segment);
  const place = `margin-left: ${percent(run.start)}; width: ${percent(run.seconds)}`;
  const figures = [...PHASES.map((phase) => `${time(run[phase])} ${phase}`), `${size(run.disk_bytes)} from disk`];
  return element(
    "li",
    {},
    element("span", { class: "spillway-name" }, `${kindName(run.kind)}: ${run.name}`),
    element("div", { class: "spillway-track" }, element("div", { class: "spillway-bar", style: place }, ...segments)),
    element("span", { class: "spillway-muted" }, figures.map(unbroken).join(", ")),
  );
}

function timeline({ runs, runs_left_out, seconds }) {
  if (!runs.length) return [];
  const key = (phase) => element("li", {}, swatch(`spillway-${phase}`), element("span", {}, phase));
  return [
    element("ol", { "aria-label": "Each model's run, in order" }, ...runs.map((run) => row(run, seconds))),
    element("p", { class: "spillway-muted" }, ...(runs_left_out ? [`${runs_left_out} later runs are left out.`] : [])),
    element("ul", { class: "spillway-legend spillway-inline" }, ...[...PHASES, "other"].map(key)),
  ];
}

/** The last job: its timeline, its limit, and the change that would help most. */
export class JobCard {
  #job;
  #seconds = element("span");
  #timeline = new Part("spillway-timeline", timeline);
  #verdict = new Part("spillway-verdict", (lines) => lines.map((line) => element("p", {}, line)));
  #apply = button("Apply", "Make this change. In the graph, it is one step to undo.", () => this.#makeChange());
  #buttons = element("div", { class: "spillway-buttons" }, this.#apply);
  #note = new Part("spillway-muted", (text) => [text]);

  constructor() {
    const title = element("h3", {}, element("span", {}, "Last job"), this.#seconds);
    const parts = [title, this.#timeline.root, this.#verdict.root, this.#buttons, this.#note.root];
    this.root = element("section", { class: "spillway-card spillway-job", hidden: "" }, ...parts);
    this.#note.root.setAttribute("role", "status");
    api.addEventListener("graphChanged", () => this.show(this.#job));
    onChangeOfWorkflow(() => this.show(this.#job));
  }

  show(job) {
    this.#job = job;
    this.root.hidden = !job;
    if (!job) return;
    const { runs, runs_left_out, seconds } = job;
    const obstacle = this.#obstacle();
    this.#seconds.textContent = time(seconds);
    this.#timeline.show({ runs, runs_left_out, seconds });
    this.#verdict.show([job.cause, job.advice]);
    this.#buttons.hidden = !job.change;
    this.#apply.setAttribute("aria-disabled", Boolean(obstacle)); // A disabled button would lose the keyboard's focus.
    this.#note.show(obstacle);
  }

  #obstacle() {
    const { change } = this.#job;
    if (!change || change.setting === "all_models") return "";
    return cameFrom(this.#job, activeWorkflow()) ? obstacleTo(change) : "That job came from another workflow.";
  }

  #makeChange() {
    const { change } = this.#job;
    if (change.setting === "all_models") {
      changeSetting(change.setting, change.value).catch((error) => this.#note.show(error.message));
    } else {
      if (!this.#obstacle()) apply(change);
      this.show(this.#job);
    }
  }
}
