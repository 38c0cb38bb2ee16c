// What both consoles show of volumes.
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

// doomedLocal names the local volumes, which go with a cluster's rented nodes.
export function doomedLocal({ rentedVolumes = [], rentedVolumeCount = 0 }) {
  const more = rentedVolumeCount - rentedVolumes.length;
  return rentedVolumeCount > 0 && [
    h("p", "The only copy of these local volumes is destroyed:"),
    h("ul", rentedVolumes.map((volume) => h("li", volume)), more > 0 && h("li", `${more} more`)),
  ];
}

export const doomedStored = ({ volumes = [] }) => volumes.length > 0 && [
  h("p", "All of these volumes are destroyed, even if their reclaim policy is Retain:"),
  h("ul", volumes.map((volume) => h("li", volume.claim ?? volume.name))),
];
