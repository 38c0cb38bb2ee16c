//go:build linux

package volume

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	core "k8s.io/api/core/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/scaling"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/volume/store"
)

// A node keeps a volume that none of its pods uses until it has not written for idleLimit, or for unusedLimit in all. A pod
// that has finished or was deleted by force may still have writes in the node's memory.
const (
	idleLimit   = 30 * time.Second
	unusedLimit = 10 * time.Minute
)

// facts are what decide needs beyond the snapshot's lists.
type facts struct {
	*inventory.Snapshot
	// lostSince has the nodes that have been away for long enough to lose their volumes, and when they went.
	lostSince map[string]time.Time
	// unusedFor has each attached volume that no pod on its node uses.
	unusedFor map[string]time.Duration
}

// A plan lists the changes to a cluster's volumes.
type plan struct {
	// users has the nodes that may attach each volume.
	users     map[string][]string
	revoke    []store.Status
	evict     []scaling.Pod
	provision []view.Request
	grow      []growth
	// erase names the volumes whose data goes. The PersistentVolumes in release go after that.
	erase   []string
	release []view.Volume
	warn    []inventory.Warning
}

// A growth is a volume whose claim asks for more than its pods have.
type growth struct {
	view.Volume
	request view.Request
	size    int64
}

func decide(f facts) (p plan) {
	p.users = map[string][]string{}
	for _, v := range f.Volumes {
		if mustRevoke(f, v) {
			p.revoke = append(p.revoke, v)
		}
	}
	if f.View == nil {
		return p
	}
	for handle, pods := range f.View.Users {
		for _, pod := range pods {
			p.users[handle] = append(p.users[handle], pod.Node)
			if mustEvict(f, pod) && !slices.Contains(p.evict, pod) {
				p.evict = append(p.evict, pod)
			}
		}
	}
	for _, request := range f.View.Requests {
		p.follow(f.View, request)
	}
	for _, v := range f.View.Volumes {
		p.reclaim(f.Snapshot, v)
	}
	for _, v := range f.Volumes {
		// Its claim was deleted before it had a PersistentVolume, or before any pod used it.
		if !v.Used && isKept(f.View, v.Name) {
			p.erase = append(p.erase, v.Name)
		}
	}
	for _, v := range Describe(f.Snapshot) {
		at := slices.IndexFunc(f.View.Volumes, func(pv view.Volume) bool { return pv.Handle == v.Name && !pv.Released && pv.Claim.UID != "" })
		if at >= 0 && v.Problem != "" {
			p.warn = append(p.warn, inventory.Warning{About: f.View.Volumes[at].Claim, Reason: "VolumeUnavailable", Message: "volume " + v.Name + ": " + v.Problem})
		}
	}
	return p
}

func mustRevoke(f facts, v store.Status) bool {
	if v.Node == "" {
		return false
	}
	unusedFor, unused := f.unusedFor[v.Name]
	_, lost := f.lostSince[v.Node]
	switch {
	case !f.Allowed(v.Node):
		return true
	case !unused:
		return false
	case lost:
		// Until another node needs the volume, this one may yet come back with its last writes.
		return slices.ContainsFunc(f.View.Users[v.Name], func(pod scaling.Pod) bool { return pod.Node != "" })
	case !f.Reports[v.Node].LinkUp || v.Stalled != nil:
		return false
	}
	return unusedFor >= unusedLimit || unusedFor >= idleLimit && f.Now.Sub(v.WrittenAt) >= idleLimit
}

// mustEvict is true of a lost node's pod that would otherwise keep its volume there for good, since only that node's kubelet
// can finish its deletion. With no other node to go to, the pod is better off waiting.
func mustEvict(f facts, pod scaling.Pod) bool {
	since, lost := f.lostSince[pod.Node]
	if !lost {
		return false
	}
	if !pod.LeavesBy.IsZero() && f.Now.After(pod.LeavesBy) {
		return true
	}
	for _, node := range f.View.Nodes {
		// A pod that came later tolerates the node's state, and would only come back.
		if node.Ready && node.MountsVolumes && !node.Cordoned && f.Reports[node.Name].LinkUp {
			return pod.Workload != "" && !pod.Resident && !pod.Created.After(since)
		}
	}
	return false
}

func nameFor(request view.Request) string { return "pvc-" + string(request.UID) }

func sizeFor(request view.Request) int64 {
	return max((request.Bytes()+store.SizeUnit-1)/store.SizeUnit*store.SizeUnit, store.MinSize)
}

// follow provisions a claim that waits for Berth, and grows one that is bound.
func (p *plan) follow(cluster *view.View, request view.Request) {
	at := slices.IndexFunc(cluster.Volumes, func(v view.Volume) bool { return v.Claim.UID == request.UID })
	switch {
	case at >= 0:
		v, size := cluster.Volumes[at], max(sizeFor(request), cluster.Volumes[at].Size)
		if request.Volume == v.Name && request.Capacity > 0 && request.Bytes() > request.Capacity && request.Allocated != size {
			p.grow = append(p.grow, growth{v, request, size})
		}
	case request.Bound() || request.Provisioner != kube.VolumeDriver:
	case refusal(request) != "":
		p.warn = append(p.warn, inventory.Warning{About: request.ObjectReference, Reason: reasonProvisioning, Message: refusal(request)})
	default:
		p.provision = append(p.provision, request)
	}
}

func refusal(request view.Request) string {
	for _, mode := range request.Modes {
		if mode != core.ReadWriteOnce && mode != core.ReadWriteOncePod {
			return fmt.Sprintf("%s is not supported: a volume is a disk that one node has at a time, and two would corrupt it. "+
				"Ask for ReadWriteOnce, which pods on the same node can share, or for ReadWriteOncePod", mode)
		}
	}
	if request.Unsupported != "" {
		return "a new volume is an empty one of Berth's choice: remove spec." + request.Unsupported
	}
	return ""
}

// reclaim follows the reclaim policy of a PersistentVolume whose claim is gone.
func (p *plan) reclaim(s *inventory.Snapshot, v view.Volume) {
	wanted := slices.ContainsFunc(s.View.Volumes, func(other view.Volume) bool { return other.Handle == v.Handle && !other.Erase })
	at := slices.IndexFunc(s.Volumes, func(stored store.Status) bool { return stored.Name == v.Handle })
	switch {
	case !v.Erase && (!v.Deleting || !v.Finalized):
		return
	case !v.Erase || wanted || at < 0:
	case s.Volumes[at].Node != "":
		return
	default:
		p.erase = append(p.erase, v.Handle)
	}
	p.release = append(p.release, v)
}

// isKept reports whether nothing in the cluster names a volume, or is about to.
func isKept(cluster *view.View, name string) bool {
	return !slices.ContainsFunc(cluster.Volumes, func(v view.Volume) bool { return v.Handle == name }) &&
		!slices.ContainsFunc(cluster.Requests, func(request view.Request) bool { return !request.Bound() && strings.HasPrefix(name, nameFor(request)) })
}

// Describe returns what a cluster's status says of its volumes. Without a view, what only that could tell stays as it was.
func Describe(s *inventory.Snapshot) (all []api.ClusterVolume) {
	for _, v := range s.Volumes {
		described := api.ClusterVolume{
			Name: v.Name, Claim: v.Claim, SizeBytes: v.Size, UsedBytes: (v.Allocated + store.SizeUnit - 1) / store.SizeUnit * store.SizeUnit, Node: v.Node,
		}
		if v.Damage != nil {
			described.Problem = v.Damage.Error()
		} else if v.Stalled != nil {
			described.Problem = fmt.Sprintf("its writes wait, since %v", v.Stalled)
		}
		all = append(all, described)
	}
	find := func(name string) int {
		return slices.IndexFunc(all, func(v api.ClusterVolume) bool { return v.Name == name })
	}
	// A volume's record has only its first claim.
	for _, before := range s.Cluster.Status.Volumes {
		if at := find(before.Name); at >= 0 {
			all[at].Claim, all[at].Kept = before.Claim, before.Kept
		}
	}
	if s.View == nil {
		return all
	}
	for i := range all {
		all[i].Kept = isKept(s.View, all[i].Name)
	}
	for _, v := range s.View.Volumes {
		if at := find(v.Handle); at >= 0 {
			all[at].Claim = cmp.Or(v.ClaimName(), all[at].Claim)
		} else if !v.Erase && !v.Deleting && len(all) < maxListed {
			all = append(all, api.ClusterVolume{Name: v.Handle, Claim: v.ClaimName(), SizeBytes: v.Size, Problem: missing})
		}
	}
	slices.SortFunc(all, func(a, b api.ClusterVolume) int { return cmp.Compare(a.Name, b.Name) })
	return all
}

const (
	// maxListed bounds the status, since a tenant can write any number of PersistentVolumes that name no volume.
	maxListed = 128
	missing   = "its files are not on this appliance, so its pods wait: they may be on the one that ran the cluster before, " +
		"in an earlier volumes.dir, or in a backup. Put them into volumes.dir, or delete the claim to start empty"
)
