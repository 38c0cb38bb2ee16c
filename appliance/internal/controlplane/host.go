//go:build linux

package controlplane

import (
	"bytes"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/netip"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/controlplane/capacity"
	"github.com/berth/berth/appliance/internal/metrics"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/components/fairshare"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/vault"
)

// ErrVault marks a vault that could not be asked. Waiting for it does not count against a cluster's time to start.
var ErrVault = errors.New("the vault cannot be used")

// Records is what instances need of package records.
type Records interface {
	Allocate(ctx context.Context, id string, from records.Pool) (records.Instance, error)
	Advance(ctx context.Context, instance *records.Instance, step func(*records.Instance)) error
	RevokeAll(ctx context.Context, id string) error
	Abandon(ctx context.Context, id string) error
	Release(ctx context.Context, id string) error
}

// Host makes and destroys the instances of one appliance. It is safe for concurrent use.
type Host struct {
	Runtime Runtime
	Records Records
	Vault   vault.Vault
	// Programs returns the directory of a Kubernetes version, and downloads it if need be.
	Programs func(ctx context.Context, version string) (string, error)
	// Addresses are the subnets of Range and the ports that instances may have.
	Range     netip.Prefix
	Addresses records.Pool
	Meter     *capacity.Meter
	Queue     *capacity.Queue
	Shares    *fairshare.Host
	Config    func() *config.Config
	// DiskFull reports whether the stores are on a disk that is full.
	DiskFull func() bool
	Metrics  *metrics.Clusters
}

// Instance returns a handle on an instance, which may be new or may have processes from a previous daemon. It starts nothing.
func (h *Host) Instance(id string, owner Owner) *Instance {
	in := &Instance{ID: id, Share: h.Shares.NewAccount(), host: h, cgroup: h.Runtime.Cgroup(id), active: new(slot)}
	// The kills that an earlier daemon saw are of unknown age.
	in.Health = Health{in: in, oomKills: in.cgroup.OOMKills()}
	in.SetOwner(owner)
	return in
}

// Allocate gives an instance a subnet and a port, or returns those that it has.
func (h *Host) Allocate(ctx context.Context, id string) (records.Instance, error) {
	return h.Records.Allocate(ctx, id, h.Addresses)
}

// Identity reads an instance's keys from the vault, and checks them against its record. It generates keys, and updates the
// record, only for an instance that never had any.
func (h *Host) Identity(ctx context.Context, record *records.Instance) (*kube.Identity, error) {
	path := IdentityPath(record.ID)
	bundle, err := h.Vault.Get(ctx, path)
	if errors.Is(err, vault.ErrNotFound) {
		if record.Identity != nil {
			return nil, fmt.Errorf("%w: the vault has no secret %s", kube.ErrMismatch, path)
		}
		if bundle, err = kube.MintIdentity(record.ID); err != nil {
			return nil, err
		}
		err = h.Vault.Create(ctx, path, bundle)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrVault, err)
	}
	sum := sha256.Sum256(bundle)
	if record.Identity != nil && !bytes.Equal(sum[:], record.Identity) {
		return nil, fmt.Errorf("%w: the sha256 of the vault's secret %s is not the recorded one", kube.ErrMismatch, path)
	}
	identity, err := kube.ParseIdentity(bundle, record.ID)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", kube.ErrMismatch, err)
	}
	if record.Identity == nil {
		err = h.Records.Advance(ctx, record, func(i *records.Instance) { i.Identity = sum[:] })
	}
	return identity, err
}

// Kill ends an instance's processes, also those of a previous daemon.
func (h *Host) Kill(id string) error { return h.Runtime.Cgroup(id).Remove() }

// Destroy removes all that an instance has. It can be repeated. The record goes last, so that package gc finds what a crash leaves.
func (h *Host) Destroy(ctx context.Context, id string) error {
	// What a crash leaves from here on is not whole, and must not be offered for recovery.
	if err := h.Records.Abandon(ctx, id); err != nil {
		return err
	}
	if err := h.Kill(id); err != nil {
		return err
	}
	// The data goes before its keys, so that there is never data without keys.
	if err := h.Runtime.Destroy(ctx, id); err != nil {
		return err
	}
	for _, path := range []string{VaultKeysPath(id), IdentityPath(id), CertificatesPath(id)} {
		if err := h.Vault.Delete(ctx, path); err != nil {
			return err
		}
	}
	return h.Records.Release(ctx, id)
}
