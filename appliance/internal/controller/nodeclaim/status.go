//go:build linux

package nodeclaim

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/controller/localvolume"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/nodes/inventory"
)

const (
	// workedAfter is how long a node must be healthy to count as having worked. Its Node may still say Ready from before a restart.
	workedAfter = 10 * time.Second
	// maxListedVolumes bounds a claim's status, since a tenant can create any number.
	maxListedVolumes = 100
	probeInterval    = 10 * time.Second
	// downloadLimit bounds the wait for downloads, since anyone can keep one going.
	downloadLimit = 30 * time.Minute
)

// observeNode adds to a live claim's status what its link and the cluster say about the node.
func (c *Controller) observeNode(ctx context.Context, s *inventory.Snapshot, claim *api.NodeClaim, contract *api.ComputeContract) error {
	status, report := &claim.Status, s.Reports[claim.Name]
	status.LinkUp = report.LinkUp
	if s.View == nil {
		if status.Ready = status.Ready && s.Tenant != nil; s.Tenant == nil && claim.Spec.Local > 0 {
			delete(s.Memory.Worked, claim.Name)
		}
		if keptThroughStop(s, claim) {
			explainStop(claim)
		}
		return nil
	}
	// The claim lists the volumes, so that they are also known while the cluster cannot be read.
	volumes := localvolume.OnlyOn(s.View, claim.Name)
	status.Volumes, status.VolumeCount = volumes[:min(len(volumes), maxListedVolumes)], int32(len(volumes))

	listed, exists := s.View.Nodes[claim.Name]
	node := claimstate.Node{Listed: exists, Reported: listed.Reported, Ready: listed.Ready}
	// A local node starts again with its cluster, and its Node still says what it last said.
	if claim.Spec.Local > 0 && !s.Memory.Worked[claim.Name] {
		node.Ready = node.Ready && report.LinkUp && report.Step == ""
	}
	if !exists && status.Phase == api.ClaimRunning {
		// The view may lag, and a Node that was deleted ends its claim.
		if _, err := s.Tenant.Client.CoreV1().Nodes().Get(ctx, claim.Name, metav1.GetOptions{}); !apierrors.IsNotFound(err) {
			return err
		}
	}
	if status.Phase == api.ClaimJoining || status.Phase == api.ClaimRunning {
		if node.Ready && report.LinkUp && report.Step == "" && s.Lasted(inventory.Healthy, claim.Name) >= workedAfter {
			s.Memory.Worked[claim.Name] = true
		}
		status.Message, node.Returning = message(s, claim), !s.Memory.Worked[claim.Name]
		downloading := c.Downloads.Busy() && mayBeDownloading(s, claim)
		if !node.Ready && !downloading && s.Link.Phase == api.LinkListening && (report.LinkUp || contract == nil || c.online(ctx, s, contract)) {
			node.Waited = s.Lasted(inventory.NotReady, claim.Name)
		}
	}
	bootTimeout, err := c.Store.BootTimeout(ctx, s, status.Infra.Requester)
	if err != nil {
		return err
	}
	err = claimstate.Observe(claim, node, 2*bootTimeout, s.Now)
	if claim.Live() {
		status.Warning = warning(s, claim.Name)
	}
	return err
}

// mayBeDownloading reports whether a claim's node may still be fetching its programs. The appliance's own uplink sets the
// pace of that, and all new nodes share it.
func mayBeDownloading(s *inventory.Snapshot, claim *api.NodeClaim) bool {
	held := claim.Status.Contract.HeldAt
	return claim.Status.ReadyAt == nil && held != nil && s.Now.Sub(held.Time) < downloadLimit
}

// online reports whether this machine reaches the market. While it does not, its own uplink may be why a node is silent.
func (c *Controller) online(ctx context.Context, s *inventory.Snapshot, contract *api.ComputeContract) bool {
	if s.Now.Sub(s.Memory.MarketProbedAt) >= probeInterval {
		ctx, cancel := context.WithTimeout(ctx, probeInterval/2)
		defer cancel()
		s.Memory.MarketProbedAt, s.Memory.MarketOnline = s.Now, c.Market.Online(ctx, contract)
	}
	return s.Memory.MarketOnline
}

func explainStop(claim *api.NodeClaim) {
	var volumes api.RentedVolumes
	volumes.Add(claim)
	claim.Status.Message = "kept for its volumes while the cluster is stopped"
	claim.Status.Warning = fmt.Sprintf("node %s stays rented until %s, and its volumes end with it: start the cluster before then to copy off %s",
		claim.Name, claimstate.ContractEnd(claim), volumes)
}

// message describes a node that is Joining or Running.
func message(s *inventory.Snapshot, claim *api.NodeClaim) string {
	switch status, node := claim.Status, s.View.Nodes[claim.Name]; {
	case !s.Joined(claim.Name):
		return "waiting for the guest to join"
	case status.ReplacedAt != nil && !node.Ready:
		return "not ready, so it is replaced, and kept for its volumes until " + claimstate.ContractEnd(claim)
	case !status.LinkUp && status.JoinedAt == nil:
		return "waiting for its link"
	case !status.LinkUp:
		return "its link is down, so logs, exec and webhooks cannot reach it"
	case status.Draining == api.DrainScaleIn:
		return "draining, since it is not needed"
	case status.Draining == api.DrainSleep:
		return "draining, since the cluster is going to sleep"
	case status.Draining == api.DrainExpiry:
		return "draining, since its contract ends at " + claimstate.ContractEnd(claim)
	case status.Draining == api.DrainUpgrade:
		return "draining, since its successor runs Kubernetes " + s.Cluster.Status.Version
	case s.Reports[claim.Name].Step != "":
		return s.Reports[claim.Name].Step
	case !node.Ready && status.ReadyAt == nil:
		return "waiting for the kubelet to take pods"
	case !node.Ready:
		return "not ready: " + strings.ToValidUTF8(node.Complaint, "")
	}
	return "ready"
}

// warning returns the most pressing one about a node.
func warning(s *inventory.Snapshot, node string) string {
	var warnings []string
	for _, v := range s.View.LocalVolumes {
		if _, message := localvolume.Risk(s, v); v.Node == node && message != "" {
			warnings = append(warnings, message)
		}
	}
	slices.Sort(warnings)
	report := s.Reports[node]
	for _, sum := range slices.Sorted(maps.Keys(report.Images)) {
		if failure := report.Images[sum]; failure != "" {
			warnings = append(warnings, fmt.Sprintf("node %s cannot import an archive: %s", node, failure))
		}
	}
	if report.Warning != "" {
		warnings = append(warnings, fmt.Sprintf("node %s: %s", node, report.Warning))
	}
	return cmp.Or(warnings...)
}
