//go:build linux

// Package clusterlink keeps a cluster's ClusterLink, and tells the hub which nodes may use the link and what each should have.
package clusterlink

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
	"github.com/berth/berth/appliance/internal/nodes/inventory"
	"github.com/berth/berth/appliance/internal/nodes/view"
	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/link"
	"github.com/berth/berth/components/oci"
)

const service = "apiserver"

// Hub is the daemon's end of the nodes' links.
type Hub interface {
	// Ticket opens the appliance's link, and says how to dial it.
	Ticket(context.Context) (link.Ticket, error)
	RelayError() error
	SetNodes(instance string, cluster hub.Cluster, nodes []hub.Node)
	Retain(instance string, keep func(name string) bool)
}

// Controller reconciles the link of one cluster at a time.
type Controller struct {
	Objects client.Client
	Hub     Hub
}

// Reconcile opens the appliance's link for a cluster that has claims, and describes it in s.Link and in the cluster's
// ClusterLink. That object then lasts as long as the cluster.
func (c *Controller) Reconcile(ctx context.Context, s *inventory.Snapshot) error {
	var list api.ClusterLinkList
	if err := c.Objects.List(ctx, &list, client.InNamespace(s.Key.Namespace), client.MatchingFields{inventory.ClusterField: s.Key.Name}); err != nil {
		return fmt.Errorf("list the cluster's links: %w", err)
	}
	object := &api.ClusterLink{ObjectMeta: metav1.ObjectMeta{Namespace: s.Key.Namespace, Name: s.Instance + "-" + service}}
	gone := s.Release == inventory.ReleaseAll
	for _, found := range list.Items {
		if found.Name == object.Name && !gone {
			object = &found
		} else if err := c.Objects.Delete(ctx, &found); client.IgnoreNotFound(err) != nil {
			return fmt.Errorf("delete a link: %w", err)
		}
	}
	if gone || object.UID == "" && len(s.Claims)+len(s.Records) == 0 {
		return nil
	}
	c.open(ctx, s)
	if object.UID == "" {
		object.Spec = api.ClusterLinkSpec{ClusterRef: api.ClusterRef{Name: s.Key.Name}, Service: service, TargetPort: s.Cluster.Status.Front.Port}
		if object.Spec.TargetPort == 0 {
			return nil
		}
		if err := c.Objects.Create(ctx, object); err != nil {
			return fmt.Errorf("create the cluster's link: %w", err)
		}
	}
	if object.Status == s.Link {
		return nil
	}
	object.Status = s.Link
	return c.Objects.Status().Update(ctx, object)
}

func (c *Controller) open(ctx context.Context, s *inventory.Snapshot) {
	ticket, err := c.Hub.Ticket(ctx)
	if err != nil {
		s.Link, s.Busy = api.ClusterLinkStatus{Phase: api.LinkFailed, Message: err.Error()}, true
		return
	}
	s.Link = api.ClusterLinkStatus{Phase: api.LinkPending, EndpointID: ticket.Key.String(), DID: ticket.Key.DID(), Ticket: ticket.String()}
	switch err := c.Hub.RelayError(); {
	case s.Tenant == nil:
		s.Link.Message = "the cluster is not awake"
	case err != nil:
		s.Link.Message, s.Busy = err.Error(), true
	default:
		s.Link.Phase = api.LinkListening
	}
}

// SyncAllowedNodes gives the hub the cluster's nodes. If the cluster or its images cannot be read, it only removes nodes.
func (c *Controller) SyncAllowedNodes(s *inventory.Snapshot, cluster hub.Cluster, clockJump time.Duration) error {
	loaded, err := cluster.Images.List()
	if err == nil {
		s.Memory.Images = loaded
	}
	if s.View == nil || s.Link.Ticket == "" || s.Memory.Images == nil {
		c.Hub.Retain(s.Instance, func(name string) bool { return s.Tenant != nil && s.Allowed(name) })
	} else {
		c.Hub.SetNodes(s.Instance, cluster, allowedNodes(s, clockJump))
	}
	return err
}

// allowedNodes returns the nodes that may use the link, each with the state that it should have.
func allowedNodes(s *inventory.Snapshot, clockJump time.Duration) (nodes []hub.Node) {
	for _, name := range slices.Sorted(maps.Keys(s.Records)) {
		// A kubelet that came before its Node would create one without a pod range.
		if _, listed := s.View.Nodes[name]; listed && s.Allowed(name) && len(s.Records[name].LinkKey) == len(link.Key{}) {
			nodes = append(nodes, hub.Node{Name: name, Key: link.Key(s.Records[name].LinkKey), Range: kube.NodeRange(s.Records[name].PodRange)})
		}
	}
	for i := range nodes {
		name, state := nodes[i].Name, &nodes[i].State
		*state = wire.State{Ticket: s.Link.Ticket, Version: s.Cluster.Status.Version, APIServerPort: int(s.Cluster.Status.Front.Port), Mirrors: s.Config.Mirrors, ClockJump: clockJump}
		state.FeatureGates, state.Registries = s.Cluster.Spec.Features.FeatureGates, registriesFor(s, name)
		addImages(state, s.Memory.Images)
		state.Volumes, state.Erase = directoriesOn(s.View, name)
		for _, other := range nodes {
			peer := wire.Peer{Node: other.Name, Key: other.Key.String(), PodRange: other.Range}
			// A rented guest neither learns the addresses of the owner's networks nor names any to dial there.
			if s.Records[name].TokenSum != nil && s.Records[other.Name].TokenSum != nil {
				peer.Addresses = s.Reports[other.Name].Addresses
			}
			if other.Name != name {
				state.Peers = append(state.Peers, peer)
			}
		}
	}
	return nodes
}

func addImages(state *wire.State, loaded []api.Image) {
	for _, image := range loaded {
		id := images.LoadID(image)
		if state.Images = append(state.Images, id); image.Architectures != nil {
			if state.Architectures == nil {
				state.Architectures = map[string][]string{}
			}
			state.Architectures[id] = image.Architectures
		}
		for _, name := range image.Names {
			if full, err := oci.FullName(name); err == nil {
				state.LoadedNames = append(state.LoadedNames, full)
			}
		}
	}
}

// registriesFor keeps the operator's logins from tenants and from bidders.
func registriesFor(s *inventory.Snapshot, node string) (registries map[string]wire.Registry) {
	for host, configured := range s.Config.Registries {
		registry := wire.Registry(configured)
		if s.Cluster.Spec.Account != "" || s.Cluster.Labels[api.TokenLabel] != "" && !s.IsLocal(node) || s.Records[node].TokenSum == nil {
			registry.Username, registry.Password = "", ""
		}
		if registries == nil {
			registries = map[string]wire.Registry{}
		}
		registries[host] = registry
	}
	return registries
}

// directoriesOn returns the names of the volumes that Berth created on a node.
func directoriesOn(cluster *view.View, node string) (keep, erase []string) {
	for _, v := range cluster.LocalVolumes {
		switch {
		case v.Node != node || v.Foreign:
		case v.Erase:
			erase = append(erase, v.Name)
		default:
			keep = append(keep, v.Name)
		}
	}
	slices.Sort(keep)
	slices.Sort(erase)
	return keep, erase
}
