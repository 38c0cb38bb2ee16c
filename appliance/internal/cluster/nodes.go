//go:build linux

package cluster

import (
	"context"
	"errors"
	"fmt"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/appliance/internal/lifecycle"
	"github.com/berth/berth/appliance/internal/nodes"
)

// releaseInterval is how often a cluster that waits for its nodes to go looks at them.
const releaseInterval = time.Second

func (p *pass) attachNodes() error {
	plane := &p.in.plane
	return p.Nodes.Instances.Attach(p.in.key, nodes.Serving{
		Identity: plane.Identity, Access: plane.access, EgressSocket: plane.EgressSocket(), User: plane.User, Proxy: p.in.front, Store: plane.store,
	})
}

// describeNodes copies what is known of the nodes into the status.
func (p *pass) describeNodes() {
	summary := p.Nodes.Claims.Summary(p.in.id)
	if summary == nil {
		return
	}
	p.cluster.Status.Nodes, p.cluster.Status.NodeExpiry = *summary.Nodes.DeepCopy(), summary.Expiry
	for _, c := range summary.Conditions {
		p.setCondition(c.Type, c.Status == metav1.ConditionTrue, c.Reason, c.Message)
	}
}

// releasingNodes reports whether nodes are still to be given back, and then says so in the status.
func (p *pass) releasingNodes(ctx context.Context, d lifecycle.Decision) (bool, error) {
	left, err := p.Nodes.Claims.Unreleased(ctx, p.cluster)
	if summary := p.Nodes.Claims.Summary(p.in.id); left > 0 && summary != nil && summary.ReleaseError != "" {
		p.report(d, "releasing its nodes: "+summary.ReleaseError)
		return false, errors.New("release the nodes: " + summary.ReleaseError)
	}
	if left > 0 {
		p.report(d, fmt.Sprintf("releasing its nodes, with %d to go", left))
		p.after(releaseInterval)
	}
	return left > 0, err
}

// nodesPending says why the nodes need the cluster awake, if they do.
func (p *pass) nodesPending() string {
	switch {
	case p.cluster.Spec.Nodes.Min > 0:
		return "it keeps a floor of nodes"
	case p.cluster.Status.Nodes.Claims > 0:
		return "it has a claim for a node"
	}
	return ""
}
