//go:build linux

package daemon

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"syscall"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/cluster"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/internal/tcpmss"
)

// try refuses a configuration that would stop the next start, while someone is there to read the reason.
func (d *daemon) try(ctx context.Context, next *config.Config) error {
	quiet := d.Options
	quiet.Progress = func(string, int64, int64) {}
	if err := errors.Join(checkLinks(next.Links), d.trySharedPort(next.SharedPort), checkBind(next), d.checkGroup(next), d.checkDownloads(next),
		d.tryNetwork(ctx, next), d.tryPostgres(ctx, next), d.tryVault(ctx, next)); err != nil {
		return err
	}
	_, err := quiet.install(ctx, next, next.Kubernetes.Version)
	return err
}

func checkBind(cfg *config.Config) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(cfg.Network.Bind, "0"))
	if err != nil {
		return fmt.Errorf("network.bind cannot be used: %w; name an address of this host, or remove the setting", err)
	}
	return listener.Close()
}

func listenControl(address string) (net.Listener, error) {
	listener, err := tcpmss.Listen(address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("open the control API's port: %w; stop the program that has it, or name another with --listen", err)
	} else if err != nil {
		return nil, fmt.Errorf("open the control API's port: %w; name an address of this host with --listen", err)
	}
	return listener, nil
}

func (d *daemon) tryNetwork(ctx context.Context, next *config.Config) error {
	if network, overlaps := d.fabric.Host().Overlap(next.Network.Range.Prefix); overlaps {
		return fmt.Errorf("network.range %s overlaps the host's network %s: choose another", next.Network.Range, network)
	}
	leases, err := d.records.Instances(ctx)
	if err != nil {
		return err
	}
	if first := next.Network.Ports.First; slices.ContainsFunc(leases, func(lease records.Instance) bool { return lease.Port == first }) {
		return fmt.Errorf("network.ports starts with the control API's port, and %d is a cluster's: start it elsewhere", first)
	}
	if next.Listen == "" {
		return nil
	}
	host, port, _ := net.SplitHostPort(next.Listen) // the configuration was checked
	if port == strconv.Itoa(d.controlAddress().Port) {
		port = "0"
	}
	listener, err := listenControl(net.JoinHostPort(host, port))
	if err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	return listener.Close()
}

func (d *daemon) tryPostgres(ctx context.Context, next *config.Config) error {
	if next.Postgres.URL == d.cfg.Load().Postgres.URL {
		return nil
	}
	found := false
	if next.Postgres.URL != "" {
		server, err := postgres.Connect(ctx, next.Postgres.URL, 1)
		if err != nil {
			return err
		}
		defer server.Close()
		if found, err = server.Has(ctx, d.ownDatabase("").Name); err != nil {
			return err
		}
	}
	if !found {
		return errors.New("postgres.url changes to a server without this appliance's databases, and Berth moves none: leave it as it is, or copy them first")
	}
	return nil
}

func (d *daemon) tryVault(ctx context.Context, next *config.Config) error {
	if next.Vault == d.cfg.Load().Vault {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	other, err := d.openVault(ctx, next.Vault)
	if err != nil {
		return err
	}
	leases, err := d.records.Instances(ctx)
	if err := errors.Join(err, other.Check(ctx)); err != nil {
		return err
	}
	for _, lease := range leases {
		if _, err := other.Get(ctx, cluster.BundlePath(lease.ID)); err != nil && lease.Identity != nil {
			return fmt.Errorf("the new vault does not give %s (%w), and Berth moves no secrets: leave vault as it is, or copy them first", cluster.BundlePath(lease.ID), err)
		}
	}
	return nil
}
