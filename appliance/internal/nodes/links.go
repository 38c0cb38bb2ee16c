//go:build linux

package nodes

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"time"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/nodes/hub"
	"github.com/berth/berth/appliance/internal/nodes/images"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
)

const (
	linkService   = "apiserver"
	probeInterval = 10 * time.Second
)

// keepLink opens the appliance's link for a cluster that has claims, and describes it in the cluster's ClusterLink.
// That object then lasts as long as the cluster.
func (p *pass) keepLink(ctx context.Context) error {
	var list api.ClusterLinkList
	if err := p.Objects.List(ctx, &list, client.InNamespace(p.key.Namespace), client.MatchingFields{clusterField: p.key.Name}); err != nil {
		return fmt.Errorf("list the cluster's links: %w", err)
	}
	object := &api.ClusterLink{ObjectMeta: metav1.ObjectMeta{Namespace: p.key.Namespace, Name: p.instance + "-" + linkService}}
	gone := p.cluster == nil || p.releasing && p.cluster.DeletionTimestamp != nil
	for i, found := range list.Items {
		if found.Name == object.Name && !gone {
			object = &list.Items[i]
		} else if err := p.Objects.Delete(ctx, &found); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("remove a link: %w", err)
		}
	}
	if gone || object.UID == "" && len(p.claims)+len(p.known) == 0 {
		return nil
	}
	p.describeLink(ctx)
	if object.UID == "" {
		object.Spec = api.ClusterLinkSpec{ClusterRef: api.ClusterRef{Name: p.key.Name}, Service: linkService, TargetPort: p.cluster.Status.Front.Port}
		if object.Spec.TargetPort == 0 {
			return nil
		}
		if err := p.Objects.Create(ctx, object); err != nil {
			return fmt.Errorf("make the cluster's link: %w", err)
		}
	}
	if object.Status == p.link {
		return nil
	}
	object.Status = p.link
	return p.Objects.Status().Update(ctx, object)
}

func (p *pass) describeLink(ctx context.Context) {
	node, err := p.hub.Open(ctx)
	if err != nil {
		p.link, p.busy = api.ClusterLinkStatus{Phase: api.LinkFailed, Message: err.Error()}, true
		return
	}
	ticket := node.Ticket()
	p.link = api.ClusterLinkStatus{Phase: api.LinkPending, EndpointID: ticket.Key.String(), DID: ticket.Key.DID(), Ticket: ticket.String()}
	switch err := node.RelayError(); {
	case p.tenant == nil:
		p.link.Message = "the cluster is not awake"
	case err != nil:
		p.link.Message, p.busy = err.Error(), true
	default:
		p.link.Phase, p.pathOpen = api.LinkListening, true
	}
}

// online reports whether this machine reaches the market. While it does not, its own uplink may be why a node is silent.
func (p *pass) online(ctx context.Context, contract *api.ComputeContract) bool {
	if p.now.Sub(p.probedAt) >= probeInterval {
		ctx, cancel := context.WithTimeout(ctx, probeInterval/2)
		defer cancel()
		p.probedAt, p.wasOnline = p.now, p.Market.Online(ctx, contract)
	}
	return p.wasOnline
}

// seat tells the hub which nodes the cluster has, and what each of them should have. Without a view it only takes seats away.
func (p *pass) seat() error {
	stored, unread := p.images.List()
	if unread == nil {
		p.loaded = stored
	}
	if p.view == nil || p.link.Ticket == "" || p.loaded == nil {
		p.hub.Retain(p.instance, func(name string) bool { return p.tenant != nil && p.belongs(name) })
		return unread
	}
	var members []hub.Node
	for _, name := range slices.Sorted(maps.Keys(p.known)) {
		// A kubelet that came before its Node would make one without a pod range.
		if _, listed := p.view.Nodes[name]; listed && p.belongs(name) && len(p.known[name].LinkKey) == len(link.Key{}) {
			members = append(members, hub.Node{Name: name, Key: link.Key(p.known[name].LinkKey), Range: kube.NodeRange(p.known[name].PodRange)})
		}
	}
	for i := range members {
		name, state := members[i].Name, &members[i].State
		*state = wire.State{Ticket: p.link.Ticket, Version: p.cluster.Status.Version, APIServerPort: int(p.cluster.Status.Front.Port), Mirrors: p.cfg.Mirrors}
		state.ClockJump = p.Clock.Jump()
		for _, image := range p.loaded {
			state.Images = append(state.Images, images.LoadID(image))
		}
		state.Volumes, state.Erase = p.volumesOn(name)
		for _, other := range members {
			peer := wire.Peer{Node: other.Name, Key: other.Key.String(), PodRange: other.Range}
			// A stranger's guest neither learns the addresses of the owner's networks nor names any to dial there.
			if p.known[name].TokenSum != nil && p.known[other.Name].TokenSum != nil {
				report, _ := p.hub.Report(p.instance, other.Name)
				peer.Addresses = report.Addresses
			}
			if other.Name != name {
				state.Peers = append(state.Peers, peer)
			}
		}
	}
	p.hub.SetNodes(p.instance, hub.Cluster{Identity: p.tenant.identity, Proxy: p.tenant, Images: &p.images, Changed: p.poker()}, members)
	return unread
}

// poker holds on to nothing of the pass.
func (p *pass) poker() func() {
	m, key := p.Manager, p.key
	return func() { m.poke(key) }
}
