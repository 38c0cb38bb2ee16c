//go:build linux

// Package preflight checks a configuration against this host and its data, which package config knows nothing of.
package preflight

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/deps"
	"github.com/berth/berth/appliance/internal/kubeversion"
	"github.com/berth/berth/appliance/internal/links"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/state"
	"github.com/berth/berth/appliance/internal/stores"
	"github.com/berth/berth/internal/tcpmss"
	"github.com/berth/berth/netns"
)

// CheckStart makes the checks that need nothing to be open yet.
func CheckStart(cfg *config.Config, programs deps.Installer) error {
	return errors.Join(links.Check(cfg.Links), links.CheckSharedPort(cfg.SharedPort), checkBind(cfg), CheckVolumesDir(cfg), programs.CheckDownloads(cfg))
}

// CheckGroup refuses a change of group, which would leave the clusters behind.
func CheckGroup(cfg *config.Config, stamp state.Stamp) error {
	if !stamp.Provisioned || stamp.Group == cfg.Group.Name {
		return nil
	}
	was := "has stood alone"
	if stamp.Group != "" {
		was = "belongs to the group " + stamp.Group
	}
	return fmt.Errorf("this appliance %s, and its clusters cannot follow a change of group.name: "+
		"set that as it was, or start with an empty --state-dir and move them by backup and restore", was)
}

func checkBind(cfg *config.Config) error {
	listener, err := net.Listen("tcp", net.JoinHostPort(cfg.Network.Bind, "0"))
	if err != nil {
		return fmt.Errorf("network.bind cannot be used: %w; name an address of this host, or remove the setting", err)
	}
	return listener.Close()
}

// CheckVolumesDir does not make a directory that is missing, which may be on a disk that is not mounted.
func CheckVolumesDir(cfg *config.Config) error {
	if cfg.Volumes.Dir == "" {
		return nil
	}
	if err := unix.Access(cfg.Volumes.Dir+"/.", unix.W_OK); err != nil {
		return fmt.Errorf("volumes.dir cannot be used: %s: %w; make or mount that directory, or remove the setting", cfg.Volumes.Dir, err)
	}
	return nil
}

// ListenControl opens the control API's port. Its errors say what to change.
func ListenControl(address string) (net.Listener, error) {
	listener, err := tcpmss.Listen(address)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("open the control API's port: %w; stop the program that has it, or name another with --listen", err)
	} else if err != nil {
		return nil, fmt.Errorf("open the control API's port: %w; name an address of this host with --listen", err)
	}
	return listener, nil
}

// Checker checks a new configuration for a daemon that runs.
type Checker struct {
	// Running returns the configuration in force.
	Running     func() *config.Config
	Stamp       state.Stamp
	ControlPort int
	Network     interface{ Host() netns.Host }
	Programs    deps.Installer
	Stores      *stores.Stores
	Links       *links.Links
	// IdentityPath returns where the vault has the keys of an instance.
	IdentityPath func(instance string) string
}

// Check refuses a configuration that would make the next start fail, while someone is there to read the reason.
func (c Checker) Check(ctx context.Context, next *config.Config) error {
	if err := errors.Join(links.Check(next.Links), c.Links.TrySharedPort(next.SharedPort), checkBind(next), CheckVolumesDir(next), CheckGroup(next, c.Stamp),
		c.checkVersions(next), c.Programs.CheckDownloads(next), c.checkNetwork(ctx, next), c.checkPostgres(ctx, next), c.checkVault(ctx, next)); err != nil {
		return err
	}
	_, err := c.Programs.Install(ctx, next, next.Kubernetes.Version, func(string, int64, int64) {})
	return err
}

// checkVersions lets pass what is in force already, since an earlier release took any version.
func (c Checker) checkVersions(next *config.Config) error {
	running := c.Running()
	if err := kubeversion.Check(next.Kubernetes.Version); err != nil && next.Kubernetes.Version != running.Kubernetes.Version {
		return fmt.Errorf("kubernetes.version: %w", err)
	}
	for i, listed := range next.Clusters {
		same := func(c config.Cluster) bool {
			return c.Name == listed.Name && c.Owner == listed.Owner && c.Version == listed.Version
		}
		if err := kubeversion.Check(listed.Version); err != nil && listed.Version != "" && !slices.ContainsFunc(running.Clusters, same) {
			return fmt.Errorf("clusters[%d].version: %w", i, err)
		}
	}
	return nil
}

func (c Checker) checkNetwork(ctx context.Context, next *config.Config) error {
	if network, overlaps := c.Network.Host().Overlap(next.Network.Range.Prefix); overlaps {
		return fmt.Errorf("network.range %s overlaps the host's network %s: choose another", next.Network.Range, network)
	}
	instances, err := c.Stores.Records.Instances(ctx)
	if err != nil {
		return err
	}
	if first := next.Network.Ports.First; slices.ContainsFunc(instances, func(instance records.Instance) bool { return instance.Port == first }) {
		return fmt.Errorf("network.ports starts with the control API's port, and %d is a cluster's: start it elsewhere", first)
	}
	if next.Listen == "" {
		return nil
	}
	host, port, _ := net.SplitHostPort(next.Listen) // the configuration was checked
	if port == strconv.Itoa(c.ControlPort) {
		port = "0"
	}
	listener, err := ListenControl(net.JoinHostPort(host, port))
	if err != nil {
		return fmt.Errorf("listen: %w", err)
	}
	return listener.Close()
}

func (c Checker) checkPostgres(ctx context.Context, next *config.Config) error {
	if next.Postgres.URL == c.Running().Postgres.URL {
		return nil
	}
	if next.Postgres.URL != "" {
		if found, err := c.Stores.ExistOn(ctx, next.Postgres.URL); found || err != nil {
			return err
		}
	}
	return errors.New("postgres.url changes to a server without this appliance's databases, and Berth moves none: leave it as it is, or copy them first")
}

func (c Checker) checkVault(ctx context.Context, next *config.Config) error {
	if next.Vault == c.Running().Vault {
		return nil
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	other, err := c.Stores.OpenVault(ctx, next.Vault)
	if err != nil {
		return err
	}
	instances, err := c.Stores.Records.Instances(ctx)
	if err := errors.Join(err, other.Check(ctx)); err != nil {
		return err
	}
	for _, instance := range instances {
		path := c.IdentityPath(instance.ID)
		if _, err := other.Get(ctx, path); err != nil && instance.Identity != nil {
			return fmt.Errorf("the new vault does not give %s (%w), and Berth moves no secrets: leave vault as it is, or copy them first", path, err)
		}
	}
	return nil
}
