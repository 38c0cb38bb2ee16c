//go:build linux

package cluster

import (
	"context"
	"log/slog"

	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/backup/restore"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/pool"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/credentials"
	"github.com/berth/berth/appliance/internal/ha"
	"github.com/berth/berth/appliance/internal/nodes/claimstate"
	"github.com/berth/berth/appliance/internal/records"
	"github.com/berth/berth/appliance/internal/safeclock"
)

// Options are what the controller works with.
type Options struct {
	// Objects reads without a cache.
	Objects client.Client
	Cache   client.Reader
	Records Records
	// Clock is the one by which clusters and their nodes expire.
	Clock *safeclock.Clock
	Disk  interface{ Full() bool }
	Log   *slog.Logger
	// Versions lists those of Kubernetes that can run here.
	Versions func() api.KubernetesVersionList

	Host        *controlplane.Host
	Spares      *pool.Pool
	Registry    *registry.Registry
	Endpoints   *apiproxy.Endpoints
	Credentials *credentials.Service
	Placement   *ha.Placement

	Restores *restore.Finisher
	Backups  Backups
	Nodes    Nodes
	Vaults   Vaults
	Orphans  interface{ Enqueue() }
}

// Records is what the controller needs of package records.
type Records interface {
	Instance(ctx context.Context, id string) (records.Instance, error)
	RevokeAll(ctx context.Context, id string) error
	Define(ctx context.Context, id string, cluster *api.Cluster) error
	Definition(ctx context.Context, id string) (records.Definition, error)
}

// Backups is export.UpgradeBackups.
type Backups interface {
	Take(context.Context, *api.Cluster) (path string, err error)
	Remove(label string) error
}

// Nodes is what a cluster's status, its stop and its deletion depend on.
type Nodes interface {
	Summary(instance string) *claimstate.Summary
	Park(instance string, parked bool)
	LocalMemory(instance string) int64
	Unreleased(context.Context, *api.Cluster) (int, error)
}

// Vaults is tenantvault.Controller.
type Vaults interface {
	Of(instance string) apiproxy.Vault
	UpdateStatus(cluster *api.Cluster, ownerRevoked bool)
}
