//go:build linux

// Package status puts the daemon's status together, from its objects and from the checks and alerts of its parts.
package status

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/backup/schedule"
	"github.com/berth/berth/appliance/internal/ha"
)

const checkTimeout = 3 * time.Second

// A Checker is a part of the daemon that has checks of its own.
type Checker interface {
	Checks(context.Context) []api.Check
}

// An Alerter is a part of the daemon that can tell what is wrong with it.
type Alerter interface {
	Alerts() []string
}

// Spares counts the spare control planes.
type Spares interface {
	Spares() (kept, started int)
}

// Group is this appliance's view of its group.
type Group interface {
	Peers() []ha.Peer
	Lease() context.Context
}

// Reporter is safe for concurrent use.
type Reporter struct {
	// Fixed has the fields that do not change while the daemon runs.
	Fixed api.Status
	// Clusters are listed from Cache: every command asks for the status, so it must not grow slow with their number.
	Objects, Cache client.Reader
	Config         func() *config.Config
	// Stores checks the parts without which no cluster can be made.
	Stores Checker
	// Group is nil for an appliance that stands alone.
	Group  Group
	Spares Spares
	// A failed check of Checkers is reported, but leaves the daemon ready.
	Checkers []Checker
	Alerters []Alerter
	// HandleOf names an account without waiting.
	HandleOf func(did string) string
	// Backups may be nil.
	Backups func([]api.Cluster) string
	// CheckKVM is called only if there is a bidder.
	CheckKVM func(*config.Config) api.Check
}

// Ready returns an error unless the database and the vault work.
func (r *Reporter) Ready(ctx context.Context) error {
	for _, check := range r.checkStores(ctx) {
		if !check.OK {
			return errors.New(check.Detail)
		}
	}
	return nil
}

func (r *Reporter) checkStores(ctx context.Context) []api.Check {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	return r.Stores.Checks(ctx)
}

// Report returns the status. What cannot be read becomes a failed check or an alert.
func (r *Reporter) Report(ctx context.Context) api.Status {
	status := r.Fixed
	status.Checks, status.Clusters = r.checkStores(ctx), map[api.Phase]int{}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var clusters api.ClusterList
	if err := r.Cache.List(ctx, &clusters, client.UnsafeDisableDeepCopy); err != nil {
		status.Checks = append(status.Checks, api.NewCheck("clusters", "", fmt.Errorf("they cannot be listed: %w", err)))
	}
	_, status.Spares = r.Spares.Spares()
	if r.Group != nil {
		r.addGroup(&status)
	}
	status.Ready = !slices.ContainsFunc(status.Checks, func(check api.Check) bool { return !check.OK })

	for _, part := range r.Checkers {
		status.Checks = append(status.Checks, part.Checks(ctx)...)
	}
	for _, part := range r.Alerters {
		status.Alerts = append(status.Alerts, part.Alerts()...)
	}
	status.Alerts = append(status.Alerts, schedule.Alerts(r.Config().Backups, clusters.Items)...)
	if r.Backups != nil && r.Group == nil {
		status.Backups = r.Backups(clusters.Items)
	}
	r.addBidders(ctx, &status)
	r.addGateways(ctx, &status)
	for _, cluster := range clusters.Items {
		status.Clusters[cluster.Phase()]++
		for _, problem := range cluster.Problems() {
			status.Alerts = append(status.Alerts, r.name(&cluster)+": "+problem)
		}
	}
	return status
}

// name has the owner too, since any number of accounts may have a cluster of one name.
func (r *Reporter) name(cluster *api.Cluster) string {
	if cluster.Spec.Account == "" {
		return cluster.Name
	}
	return r.HandleOf(cluster.Spec.Account) + "/" + cluster.Name
}

// addGroup adds a check of the lease, and an alert for each appliance that is away.
func (r *Reporter) addGroup(status *api.Status) {
	var alive []string
	for _, peer := range r.Group.Peers() {
		if peer.Alive {
			alive = append(alive, fmt.Sprintf("%s at %s with room for %d", peer.ID, peer.Address, max(peer.Room, 0)))
		} else {
			status.Alerts = append(status.Alerts, fmt.Sprintf("appliance %s at %s is away", peer.ID, peer.Address))
		}
	}
	var err error
	if r.Group.Lease().Err() != nil {
		err = errors.New("this appliance's lease has expired, so it serves no cluster until it reaches the database")
	}
	status.Checks = append(status.Checks, api.NewCheck("group", r.Config().Group.Name+": "+strings.Join(alive, ", "), err))
}

func (r *Reporter) addBidders(ctx context.Context, status *api.Status) {
	var bidders api.MarketBidderList
	if err := r.Objects.List(ctx, &bidders); err != nil {
		status.Alerts = append(status.Alerts, "the bidders cannot be listed: "+err.Error())
	}
	for i := range bidders.Items {
		status.Bidders = append(status.Bidders, bidders.Items[i].Summary())
	}
	if len(bidders.Items) > 0 {
		status.Checks = append(status.Checks, r.CheckKVM(r.Config()))
	}
}

// addGateways adds a line for each gateway, and an alert for one that has failed.
func (r *Reporter) addGateways(ctx context.Context, status *api.Status) {
	var gateways api.GatewayList
	var sshGateways api.SshGatewayList
	if err := errors.Join(r.Objects.List(ctx, &gateways), r.Objects.List(ctx, &sshGateways)); err != nil {
		status.Alerts = append(status.Alerts, "the gateways cannot be listed: "+err.Error())
	}
	add := func(name string, s api.GatewayStatus) {
		line := string(s.Phase)
		for _, listener := range s.Listeners {
			line += " at " + listener.URL
		}
		status.Gateways = append(status.Gateways, strings.TrimSuffix(line+": "+s.Message, ": "))
		if s.Phase == api.GatewayFailed {
			status.Alerts = append(status.Alerts, name+": "+s.Message)
		}
	}
	for _, g := range gateways.Items {
		add(g.Name, g.Status)
	}
	for _, ssh := range sshGateways.Items {
		add(ssh.Name, ssh.Status)
	}
}
