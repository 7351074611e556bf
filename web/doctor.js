import { button, element } from "./dom.js";
import { post } from "./server.js";

/** Runs the doctor, and shows its report as text to copy. */
export function doctorSection() {
  const state = element("p", { role: "status", class: "spillway-name" });
  const report = element("textarea", { readonly: "", rows: 12, wrap: "off", "aria-label": "The doctor's report" });
  const copy = button("Copy report", "It has no user names or paths in it.", async () => {
    report.select();
    try {
      await navigator.clipboard.writeText(report.value);
      state.textContent = "Copied.";
    } catch {
      state.textContent = "The report is selected. Copy it with the keyboard."; // A page on plain HTTP may not.
    }
  });
  const run = button("Run the doctor", "Check the kernels, the link and the disk. A job stops it.", async () => {
    if (run.ariaDisabled === "true") return;
    run.ariaDisabled = "true";
    state.textContent = "Checking this machine…";
    section.scrollIntoView({ block: "nearest" }); // It is the panel's last, so what it adds is below the edge.
    try {
      report.value = (await post("doctor")).report;
      report.hidden = copy.hidden = false;
      state.textContent = report.value.trim().split("\n").at(-1);
    } catch (error) {
      state.textContent = error.message;
    }
    run.ariaDisabled = "false";
    if (document.activeElement === run) section.scrollIntoView({ block: "nearest" });
  });
  report.hidden = copy.hidden = true;
  const buttons = element("div", { class: "spillway-buttons" }, run, copy);
  const hint = element("p", { class: "spillway-muted" }, "Checks that Spillway works on this machine.");
  const parts = [element("h3", {}, "Doctor"), hint, buttons, state, report];
  const section = element("section", { class: "spillway-doctor" }, ...parts);
  return section;
}
