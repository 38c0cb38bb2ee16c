//go:build linux

package daemon

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/components/kine"
)

// An ownStore is one that holds the control API's objects.
type ownStore struct {
	database string
	*kine.Store
}

// checkDatabase returns the server's version, or an error unless the server and the appliance's own databases take writes.
func (d *daemon) checkDatabase(ctx context.Context) (string, error) {
	version, err := d.postgres.Version(ctx)
	if err != nil {
		return "", err
	}
	err = cmp.Or(d.postgres.CheckWritable(ctx), d.database.CheckWritable(ctx), d.common.CheckWritable(ctx))
	for _, store := range d.stores {
		if cause := store.Health().Unwritable; cause != nil && err == nil {
			err = fmt.Errorf("%s: %w", store.database, cause)
		}
	}
	return version, err
}

func (s ownStore) describe(_ context.Context, status *api.Status) {
	if at := s.Health().LostAt; time.Since(at) < api.LostWritesAlertTime {
		status.Alerts = append(status.Alerts, api.LostWritesMessage("the database "+s.database, at))
	}
}
