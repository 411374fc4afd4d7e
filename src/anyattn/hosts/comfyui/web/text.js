// Shows the text that a node of anyattn returns in the node itself.
import { app } from "../../scripts/app.js";

const NODES = ["AnyattnReport", "AnyattnCompare", "AnyattnCommand"];
const STYLE = `margin: 0; padding: 6px; box-sizing: border-box; overflow: auto; font: 11px monospace; cursor: text;
  user-select: text; border-radius: 4px; color: var(--input-text); background: var(--comfy-input-bg);`;

app.registerExtension({
  name: "anyattn.text",
  nodeCreated(node) {
    if (!NODES.includes(node.comfyClass)) return;
    // Unlike a text box, it keeps a table's lines whole.
    const element = document.createElement("pre");
    element.style.cssText = STYLE;
    // It is neither sent with a prompt nor saved, so the inputs keep their places and no old table comes back.
    const widget = node.addDOMWidget("anyattn_text", "anyattn_text", element, {
      serialize: false,
      getMinHeight: () => 200,
    });
    widget.serialize = false;
    // The report's 120 columns fit beside a scroll bar.
    node.setSize([Math.max(node.size[0], 860), node.computeSize()[1]]);

    const { onExecuted, onExecutionStart } = node;
    node.onExecuted = function (message) {
      onExecuted?.apply(this, arguments);
      element.textContent = message?.text?.join("\n") ?? "";
    };
    if (node.comfyClass !== "AnyattnReport") return;
    // A run that fails never reaches the report, which must not go on showing the run before.
    node.onExecutionStart = function () {
      onExecutionStart?.apply(this, arguments);
      element.textContent = "";
    };
  },
});
