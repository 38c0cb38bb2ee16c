//go:build linux

package gc

import (
	"slices"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/records"
)

// An inventory is all that may name an instance.
type inventory struct {
	instances   []records.Instance
	definitions map[string]records.Definition
	spares      []records.Spare
	restores    []records.Restore
	// dirs are the ids that have a directory on this appliance.
	dirs     []string
	clusters []api.Cluster
}

// classify returns the instances that no cluster or spare has. An orphan holds a cluster's data. Debris holds nobody's:
// it is what a crash left of a spare, a restore or a deletion, or the logs of a cluster that was deleted on another appliance.
func (v inventory) classify() (orphans, debris []string) {
	used := map[string]bool{}
	for _, c := range v.clusters {
		used[c.Status.Instance], used[c.Annotations[api.RestoredAnnotation]] = true, true
		if c.Status.Instance == "" {
			used[c.Annotations[api.RecoveredAnnotation]] = true
		}
	}
	for _, spare := range v.spares {
		used[spare.Instance] = true
	}
	// A restore leaves one of its two instances without a cluster: the new one until it is committed, and then the old.
	superseded := map[string]bool{}
	for _, restore := range v.restores {
		if used[restore.Instance] {
			superseded[restore.Replaces] = true
		} else if _, wasInUse := v.definitions[restore.Instance]; !wasInUse {
			superseded[restore.Instance] = true
		}
	}
	// A directory is named by an instance, or by the first instance of a cluster.
	owned := map[string]bool{}
	for _, c := range v.clusters {
		owned[c.HostLabel()] = true
	}
	for _, record := range v.instances {
		definition, defined := v.definitions[record.ID]
		owned[record.ID], owned[definition.Cluster.HostLabel()] = true, true
		// Only a cluster's first start sets Bootstrapped. It finds those that were lost before definitions were recorded.
		switch {
		case used[record.ID]:
		case (defined || record.Bootstrapped) && !superseded[record.ID]:
			orphans = append(orphans, record.ID)
		default:
			debris = append(debris, record.ID)
		}
	}
	for _, id := range v.dirs {
		if !used[id] && !owned[id] && !slices.Contains(debris, id) {
			debris = append(debris, id)
		}
	}
	return orphans, debris
}
