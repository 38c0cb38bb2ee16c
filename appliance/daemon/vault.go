//go:build linux

package daemon

import (
	"context"
	"errors"
	"io/fs"
	"net/http"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/openbao"
	"github.com/berth/berth/components/programs"
)

// vaultRoutes serves the log of a cluster's own vault, under the name of its flag and under that of its member.
func (d *daemon) vaultRoutes(mux *http.ServeMux, cluster string) {
	mux.HandleFunc("GET "+cluster+"/logs/vault", d.getVaultLog)
	mux.HandleFunc("GET "+cluster+"/logs/openbao", d.getVaultLog)
}

func (d *daemon) getVaultLog(w http.ResponseWriter, r *http.Request) {
	cluster, err := d.clusterHere(r)
	if err == nil {
		err = serveLog(w, r, d.clusters.VaultLog(cluster.Status.Instance))
	}
	switch {
	case errors.Is(err, fs.ErrNotExist) && cluster.Spec.Vault:
		err = notFound("the vault of cluster %s has written nothing yet: `berth cluster get %[1]s` says why", cluster.Name)
	case errors.Is(err, fs.ErrNotExist):
		err = notFound("cluster %s has no vault: spec.vault gives it one", cluster.Name)
	}
	if err != nil {
		fail(w, err)
	}
}

// describeVault warns before the appliance's own OpenBao token runs out.
func (d *daemon) describeVault(_ context.Context, status *api.Status) {
	secrets := d.vault
	if shared, ok := secrets.(groupVault); ok {
		secrets = shared.Vault
	}
	if alert := openbao.TokenAlert(secrets); alert != "" {
		status.Alerts = append(status.Alerts, alert)
	}
}

// checkOpenBao passes on a host without the program, unless the configuration names one.
func checkOpenBao(cfg *config.Config) api.Check {
	path, err := programs.FindOpenBao(cfg.Vault.Program)
	if errors.Is(err, programs.ErrNoOpenBao) {
		return check("openbao", "only a cluster with a vault needs it; "+err.Error(), nil)
	}
	return check("openbao", path, err)
}
