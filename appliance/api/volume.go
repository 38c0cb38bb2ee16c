package api

import "fmt"

// ClusterVolume is one of a cluster's volumes on the appliance.
type ClusterVolume struct {
	// Name is the volumeHandle of its PersistentVolume.
	Name string `json:"name"`
	// Claim is the namespace/name of its PersistentVolumeClaim, or of the last that it had.
	// +optional
	Claim string `json:"claim,omitempty"`
	// SizeBytes is how much it can hold.
	SizeBytes int64 `json:"sizeBytes"`
	// UsedBytes is how much it takes of the appliance's disk, rounded up to 1 MiB.
	// +optional
	UsedBytes int64 `json:"usedBytes,omitempty"`
	// Node is the one node that may read and write it now.
	// +optional
	Node string `json:"node,omitempty"`
	// Kept is true if no PersistentVolume names it any more. Its data stays until someone deletes the volume or the cluster.
	// +optional
	Kept bool `json:"kept,omitempty"`
	// Problem says why it cannot be used, or why its I/O waits.
	// +optional
	Problem string `json:"problem,omitempty"`
}

// String names the volume for a person.
func (v ClusterVolume) String() string {
	if v.Claim == "" {
		return v.Name
	}
	return fmt.Sprintf("%s (%s)", v.Claim, v.Name)
}

// CheckKept returns nil if the volume may be deleted by its name, and otherwise says how it goes.
func (v ClusterVolume) CheckKept() error {
	switch {
	case !v.Kept:
		return fmt.Errorf("a PersistentVolume names the volume %s: delete its claim with kubectl, and under the policy Retain also the PersistentVolume", v.Name)
	case v.Node != "":
		return fmt.Errorf("a node still has the volume %s: wait until its pods have ended", v.Name)
	}
	return nil
}

// VolumeBytes returns the sum of the sizes of the cluster's volumes, which is what its limit and its account's quota count.
func (c *Cluster) VolumeBytes() (total int64) {
	for _, v := range c.Status.Volumes {
		total += v.SizeBytes
	}
	return total
}

func (c *Cluster) volumeProblems() (problems []string) {
	for _, v := range c.Status.Volumes {
		if v.Problem != "" {
			problems = append(problems, fmt.Sprintf("volume %s: %s", v, v.Problem))
		}
	}
	if rented := c.Status.Nodes.RentedVolumes; rented.Count > 0 {
		problems = append(problems, fmt.Sprintf("these local volumes are on rented nodes, and are lost when the contracts end: %s; "+
			"`berth volume move %s NAMESPACE/CLAIM` moves one to the appliance", rented, c.Name))
	}
	return problems
}
