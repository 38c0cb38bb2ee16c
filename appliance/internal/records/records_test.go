//go:build linux

package records

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/appliance/config"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	m.Run()
}

func TestRecords(t *testing.T) {
	ctx := t.Context()
	r, err := Open(ctx, pgtest.Open(t, pgtest.Start(t, pgtest.Options(t)), "records"))
	if err != nil {
		t.Fatal(err)
	}
	pool := Pool{Subnets: 3, Ports: config.PortRange{First: 10, Last: 12}, Usable: func(port int) bool { return port != 11 }}
	lease := func(id, want string) {
		t.Helper()
		got, err := r.Allocate(ctx, id, pool)
		if text := fmt.Sprint(got.Number, got.Port, err); !strings.Contains(text, want) {
			t.Errorf("%s gets %q, want %q", id, text, want)
		}
	}
	lease("a", "0 10 <nil>")
	lease("b", "1 12 <nil>")
	lease("a", "0 10 <nil>")
	lease("c", "widen network.ports")
	pool.Subnets = 2
	lease("c", "widen network.range")
	if err := r.Release(ctx, "a"); err != nil {
		t.Fatal(err)
	}
	lease("c", "0 10 <nil>")

	if _, err := r.db.Exec(ctx, `INSERT INTO credentials SELECT 'b', n, 'someone', now(), NULL, NULL FROM generate_series(1, $1::int) AS n`, MaxCredentials); err != nil {
		t.Fatal(err)
	}
	add := func(instance, serial string) error {
		return r.AddCredential(ctx, instance, api.Credential{Serial: serial, CreatedAt: time.Now()})
	}
	if err := add("b", "over"); !errors.Is(err, ErrTooManyCredentials) {
		t.Errorf("one credential too many gives %v", err)
	}
	if _, err := r.Revoke(ctx, "c", "1"); !errors.Is(err, ErrNoCredential) {
		t.Errorf("another cluster's serial gives %v", err)
	}
	if err := errors.Join(add("c", "own"), r.RevokeAll(ctx, "b"), add("b", "x"), r.RevokeAll(ctx, "b"), add("b", "y")); err != nil {
		t.Fatal(err)
	}
	if all, err := r.Credentials(ctx, "b"); err != nil || len(all) != MaxCredentials+1 || all[len(all)-1].Revoked || !all[0].Revoked {
		t.Errorf("%d credentials are remembered, want %d: %v", len(all), MaxCredentials+1, err)
	}
}
