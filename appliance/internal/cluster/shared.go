//go:build linux

package cluster

import (
	"fmt"
	"net"

	ingresses "github.com/berth/berth/appliance/internal/controller/ingress"
)

// This file has what a cluster has on the shared port: its front, and its Ingresses.

// certificatesPath returns where the vault keeps the certificates of an instance's Ingresses.
func certificatesPath(id string) string { return "clusters/" + id + "/certificates" }

func (r *Reconciler) sharedNames(id string) []string {
	if r.Shared == nil {
		return nil
	}
	return []string{r.Shared.Host(id)}
}

func (p *pass) share(receive func(net.Conn)) (err error) {
	in := p.in
	if p.Shared == nil || in.sharedName != nil {
		return nil
	}
	if in.sharedName, err = p.Shared.Pass(in.label, p.Ingresses.APIConnections(p.cluster.Spec.Account), receive); err != nil {
		return fmt.Errorf("take the cluster's name on the shared port: %w", err)
	}
	return nil
}

func (in *instance) unshareFront() {
	if in.sharedName != nil {
		in.sharedName.Close()
		in.sharedName = nil
	}
}

// serveIngresses leaves a revoked owner's apps off the web, since their own machines may go on running them.
func (p *pass) serveIngresses() {
	in, nodes := p.in, p.Nodes.Instances
	if p.Ingresses == nil || in.stopIngresses != nil || p.denied {
		return
	}
	if client := nodes.Client(in.id); client != nil {
		in.stopIngresses = p.Ingresses.Serve(ingresses.Cluster{
			Instance: in.id, Label: in.label, Account: p.cluster.Spec.Account, Certificates: certificatesPath(in.id), Client: client, Log: in.log,
			Nodes: nodes,
		})
	}
}

func (in *instance) closeIngresses() {
	if in.stopIngresses != nil {
		in.stopIngresses()
		in.stopIngresses = nil
	}
}
