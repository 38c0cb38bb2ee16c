//go:build linux

package tenantvault

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"path/filepath"
	"sync"

	"k8s.io/client-go/kubernetes"

	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/appliance/internal/apiproxy"
	"github.com/berth/berth/appliance/internal/controlplane"
	"github.com/berth/berth/appliance/internal/controlplane/registry"
	"github.com/berth/berth/appliance/internal/externalsecrets"
	"github.com/berth/berth/components/kube"
	"github.com/berth/berth/components/openbao/server"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/programs"
	"github.com/berth/berth/components/vault"
)

// OpenBao runs each vault as an OpenBao process in its cluster's cgroup and network namespace.
type OpenBao struct {
	// Dir and Sockets have a directory for each instance.
	Dir, Sockets string
	Postgres     *postgres.Server
	Cache        programs.Cache
	// Keys is the appliance's vault.
	Keys   vault.Vault
	Config func() *config.Config
	// Client returns the daemon's client for a serving instance.
	Client func(id string) kubernetes.Interface
}

var errNoClient = errors.New("the daemon has no client for the cluster")

// LogFile returns the path of the log of an instance's vault, which belongs to no slot.
func (o *OpenBao) LogFile(id string) string {
	return filepath.Join(o.Dir, id, "logs", processName+".log")
}

func placeOf(plane *kube.Plane) server.Place {
	return server.Place{User: plane.User, Group: plane.Group}
}

// Start implements Runtime.
func (o *OpenBao) Start(entry *registry.Entry) (_ Server, err error) {
	id, plane, r := entry.Instance.ID, entry.Instance.Config(), new(running)
	cluster := o.Client(id)
	if cluster == nil {
		return nil, errNoClient
	}
	r.cluster = cluster
	r.Server = server.New(server.Options{
		Place: placeOf(plane), Network: plane.Network, Hostname: "berth-" + id + "-vault", CA: plane.Identity.ServerCA, Log: entry.Log,
		Program: func(ctx context.Context) (string, error) { return o.Cache.OpenBao(ctx, o.Config().Vault.Program, nil) },
		Dir:     filepath.Join(o.Dir, id, "vault"), Sockets: filepath.Join(o.Sockets, id, "vault"), LogFile: o.LogFile(id),
		Postgres: o.Postgres, Database: controlplane.VaultDatabase(id), Keys: o.Keys, KeysPath: controlplane.VaultKeysPath(id),
		Written: func(key string) { r.secrets.Written(key) },
		Changed: func() {
			r.secrets.HealthChanged()
			entry.Enqueue()
		},
	})
	r.secrets, err = externalsecrets.New(externalsecrets.Options{
		Client: cluster, Vault: r.Server, Changed: entry.Enqueue, Health: func() externalsecrets.Health { return healthOf(r.Server.State().Err) },
	})
	if err != nil {
		return nil, err
	}
	var ctx context.Context
	ctx, r.cancel = context.WithCancel(context.Background())
	r.loops.Go(func() { r.Run(ctx) })
	r.loops.Go(func() { r.secrets.Run(ctx) })
	return r, nil
}

// Remove implements Runtime.
func (o *OpenBao) Remove(ctx context.Context, entry *registry.Entry) error {
	cluster := o.Client(entry.Instance.ID)
	if cluster == nil {
		return errNoClient
	}
	return errors.Join(placeOf(entry.Instance.Config()).Clear(), externalsecrets.Withdraw(ctx, cluster))
}

type running struct {
	*server.Server
	cluster kubernetes.Interface
	secrets *externalsecrets.Controller
	cancel  context.CancelFunc
	loops   sync.WaitGroup
}

func (r *running) ServeVault(w http.ResponseWriter, request *http.Request, caller apiproxy.VaultCaller) {
	if admit(w, request, r.cluster, caller) {
		r.ServeHTTP(w, request)
	}
}

func (r *running) State() (int, externalsecrets.Health, error) {
	now := r.Server.State()
	err := cmp.Or(now.Err, r.secrets.Err())
	return now.PID, healthOf(err), err
}

func (r *running) Stop() {
	r.cancel()
	r.loops.Wait()
}

func healthOf(err error) externalsecrets.Health {
	switch {
	case err == nil:
		return externalsecrets.Serving
	case errors.Is(err, server.ErrStarting), errors.Is(err, externalsecrets.ErrStarting):
		return externalsecrets.Starting
	}
	return externalsecrets.Failing
}
