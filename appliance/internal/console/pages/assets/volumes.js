// The columns that both consoles show of a volume on the appliance.
import { h } from "./dom.js";
import { badge, bytes, problem } from "./widgets.js";

const stateOf = (volume) => (volume.problem ? "Failing" : volume.kept ? "Kept" : volume.node ? "In use" : "Idle");

export const volumeColumns = {
  Volume: (volume) => [volume.claim, h("small", volume.name)],
  State: (volume) => badge(stateOf(volume)),
  Size: (volume) => bytes(volume.sizeBytes),
  Used: (volume) => bytes(volume.usedBytes),
  Node: (volume) => volume.node,
};

export const volumeProblems = (volumes) => volumes.map((volume) => volume.problem && problem(`${volume.claim ?? volume.name}: ${volume.problem}`));

export const volumeBytes = (volumes = []) => volumes.reduce((sum, volume) => sum + volume.sizeBytes, 0);
