//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/backup/schedule"
	"github.com/berth/berth/appliance/internal/reserve"
	"github.com/berth/berth/appliance/internal/safeclock"
)

const (
	checkTimeout = 3 * time.Second
	// conflictMemory is how long the status names a change of the fence.
	conflictMemory = time.Hour
)

var errNotStarted = errors.New("the daemon is starting or stopping")

func check(name, detail string, err error) api.Check {
	if err != nil {
		detail = err.Error()
	}
	return api.Check{Name: name, OK: err == nil, Detail: detail}
}

// vitals look at the parts without which no cluster can be made.
func (d *daemon) vitals(ctx context.Context) []api.Check {
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	cfg := d.cfg.Load()
	server, backend := "embedded", "built in"
	if cfg.Postgres.URL != "" {
		server = "external"
	}
	if cfg.Vault.OpenBao.Address != "" {
		backend = "OpenBao at " + cfg.Vault.OpenBao.Address
	}
	version, err := d.checkDatabase(ctx)
	return []api.Check{
		check("database", fmt.Sprintf("PostgreSQL %s, %s, %d of %d connections", version, server, d.postgres.Connections(), d.postgres.Budget()), err),
		check("vault", backend, d.vault.Check(ctx)),
	}
}

func (d *daemon) ready(ctx context.Context) error {
	if !d.started.Load() {
		return errNotStarted
	}
	for _, vital := range d.vitals(ctx) {
		if !vital.OK {
			return errors.New(vital.Detail)
		}
	}
	return nil
}

func (d *daemon) checkFence() api.Check {
	var err error
	if at := d.fabric.RepairedAt(); !at.IsZero() && time.Since(at) < conflictMemory {
		err = fmt.Errorf("another program flushed or changed the nftables table berth-%s %s ago, and Berth put it back: "+
			"have that program, such as nftables.service with `flush ruleset`, leave the table alone", d.stamp.Appliance, time.Since(at).Round(time.Second))
	}
	return check("fence", "nftables table berth-"+d.stamp.Appliance, err)
}

func (d *daemon) hostAlerts() (alerts []string) {
	if d.disk.Full() && d.cfg.Load().Postgres.URL == "" {
		alerts = append(alerts, fmt.Sprintf("the disk is full: clusters take only deletions and small changes until %d MiB are free", reserve.Enough>>20))
	}
	if jump := d.clock.Jump(); jump > 0 {
		alerts = append(alerts, fmt.Sprintf("the clock has jumped %s ahead: nothing expires by it until that has lasted for %s", jump, safeclock.Patience))
	}
	return alerts
}

// onStatus lets a part of the daemon add its checks and alerts to the status. It is called only while the daemon starts.
func (d *daemon) onStatus(describe func(context.Context, *api.Status)) {
	d.describers = append(d.describers, describe)
}

func (d *daemon) status(ctx context.Context) api.Status {
	status := api.Status{
		Ready: true, Version: d.Version, Appliance: d.stamp.Appliance, PID: os.Getpid(), StartedAt: d.startedAt,
		Range: d.claim.Range.String(), Ports: d.claim.Ports.String(), Checks: d.vitals(ctx), Clusters: map[api.Phase]int{},
	}
	ctx, cancel := context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	var clusters api.ClusterList
	// Every command asks for the status, so it must not grow slow with many clusters.
	if err := d.cache.List(ctx, &clusters, client.UnsafeDisableDeepCopy); err != nil {
		status.Checks = append(status.Checks, check("clusters", "", fmt.Errorf("they cannot be listed: %w", err)))
	}
	_, status.Spares = d.clusters.Spares()
	d.describeGroup(&status)
	for _, c := range status.Checks {
		status.Ready = status.Ready && c.OK
	}
	status.Checks = append(status.Checks, checkDisk(d.StateDir), checkFirewall(), d.checkFence())
	status.Alerts = slices.Concat(status.Alerts, d.hostAlerts(), d.clusters.Orphans.Alerts(), schedule.Alerts(d.cfg.Load().Backups, clusters.Items))
	status.Checks = append(status.Checks, d.sharedPortChecks()...)
	var bidders api.MarketBidderList
	if err := d.objects.List(ctx, &bidders); err != nil {
		status.Alerts = append(status.Alerts, "the bidders cannot be listed: "+err.Error())
	}
	for i := range bidders.Items {
		status.Bidders = append(status.Bidders, bidders.Items[i].Summary())
	}
	d.describeGateways(ctx, &status)
	for _, describe := range d.describers {
		describe(ctx, &status)
	}
	for _, cluster := range clusters.Items {
		status.Clusters[cluster.Phase()]++
		for _, problem := range cluster.Problems() {
			status.Alerts = append(status.Alerts, cluster.Name+": "+problem)
		}
	}
	return status
}
