//go:build linux

package stores

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/openbao"
)

// An objectStore holds objects of the control API.
type objectStore struct {
	database string
	*kine.Store
}

// Checks looks at the database and the vault.
func (s *Stores) Checks(ctx context.Context) []api.Check {
	cfg, server, backend := s.options.Config, "embedded", "built in"
	if cfg.Postgres.URL != "" {
		server = "external"
	}
	if cfg.Vault.OpenBao.Address != "" {
		backend = "OpenBao at " + cfg.Vault.OpenBao.Address
	}
	version, err := s.checkDatabase(ctx)
	return []api.Check{
		api.NewCheck("database", fmt.Sprintf("PostgreSQL %s, %s, %d of %d connections", version, server, s.Postgres.Connections(), s.Postgres.Budget()), err),
		api.NewCheck("vault", backend, s.Vault.Check(ctx)),
	}
}

// checkDatabase returns the server's version, or an error unless the server and the appliance's own databases take writes.
func (s *Stores) checkDatabase(ctx context.Context) (string, error) {
	version, err := s.Postgres.Version(ctx)
	if err != nil {
		return "", err
	}
	err = cmp.Or(s.Postgres.CheckWritable(ctx), s.Database.CheckWritable(ctx), s.common.CheckWritable(ctx))
	for _, store := range s.objects {
		if cause := store.Health().Unwritable; cause != nil && err == nil {
			err = fmt.Errorf("%s: %w", store.database, cause)
		}
	}
	return version, err
}

// Alerts warns before the appliance's own OpenBao token expires, and after a database of objects has lost writes.
func (s *Stores) Alerts() (alerts []string) {
	secrets := s.Vault
	if shared, ok := secrets.(groupVault); ok {
		secrets = shared.Vault
	}
	if alert := openbao.TokenAlert(secrets); alert != "" {
		alerts = append(alerts, alert)
	}
	for _, store := range s.objects {
		if at := store.Health().LostAt; time.Since(at) < api.LostWritesAlertTime {
			alerts = append(alerts, api.LostWritesMessage("the database "+store.database, at))
		}
	}
	return alerts
}
