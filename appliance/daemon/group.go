//go:build linux

package daemon

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"strings"

	"k8s.io/utils/ptr"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/cluster"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/components/postgres"
)

// checkGroup refuses a change of group, which would leave the clusters behind.
func (d *daemon) checkGroup(cfg *config.Config) error {
	if !d.stamp.Provisioned || d.stamp.Group == cfg.Group.Name {
		return nil
	}
	was := "has stood alone"
	if d.stamp.Group != "" {
		was = "belongs to the group " + d.stamp.Group
	}
	return fmt.Errorf("this appliance %s, and its clusters cannot follow a change of group.name: "+
		"set that as it was, or start with an empty --state-dir and move them by backup and restore", was)
}

// groupDatabase describes one of the group's two.
func (d *daemon) groupDatabase(suffix string) postgres.Database {
	db := d.ownDatabase(suffix)
	db.Name, db.Shared = "berth_group_"+d.cfg.Load().Group.Name+suffix, true
	return db
}

// joinGroup sets d.peers, if the configuration asks for it.
func (d *daemon) joinGroup(ctx context.Context) (err error) {
	if d.cfg.Load().Group.Name == "" {
		return nil
	}
	// The lease has connections of its own, so that no flood of other queries delays it.
	db := d.groupDatabase("")
	db.Connections = 3
	pool, err := d.openDatabase(ctx, db)
	if err != nil {
		return err
	}
	d.peers, err = ha.Join(ctx, ha.Options{DB: pool, Appliance: d.stamp.Appliance, Self: d.self, Log: d.Log, Changed: func() {
		if d.started.Load() {
			d.clusters.Refresh()
		}
	}})
	if err == nil {
		d.background(d.peers.Keep)
	}
	return err
}

func (d *daemon) self() ha.Self {
	cfg, address := d.cfg.Load(), loopback
	if bind := net.ParseIP(cfg.Network.Bind); bind != nil && !bind.IsUnspecified() {
		address = bind.String()
	} else if addresses := d.fabric.Host().Addresses; len(addresses) > 0 {
		address = addresses[0].String()
	}
	address = cmp.Or(cfg.Group.Address, address)
	return ha.Self{
		Address: address, Names: append(d.frontNames(), address),
		Room: cluster.Room(d.StateDir, cfg.Limits), Most: int64(ptr.Deref(cfg.Group.MaxClusters, math.MaxInt32)),
	}
}

// describeGroup adds a check of the lease, and an alert for each appliance that is away.
func (d *daemon) describeGroup(status *api.Status) {
	if d.peers == nil {
		return
	}
	var alive []string
	for _, peer := range d.peers.Peers() {
		if peer.Alive {
			alive = append(alive, fmt.Sprintf("%s at %s with room for %d", peer.ID, peer.Address, max(peer.Room, 0)))
		} else {
			status.Alerts = append(status.Alerts, fmt.Sprintf("appliance %s at %s is away", peer.ID, peer.Address))
		}
	}
	var err error
	if d.peers.Lease().Err() != nil {
		err = errors.New("this appliance's lease has passed, so it serves no cluster until it reaches the database")
	}
	status.Checks = append(status.Checks, check("group", d.stamp.Group+": "+strings.Join(alive, ", "), err))
}
