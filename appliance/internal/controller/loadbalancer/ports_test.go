//go:build linux

package loadbalancer

import (
	"context"
	"errors"
	"slices"
	"testing"

	"github.com/berth/berth/appliance/internal/records"
)

type fakeRecords struct{ all []records.Port }

func (f *fakeRecords) Ports(context.Context) ([]records.Port, error) { return slices.Clone(f.all), nil }

func (f *fakeRecords) TakePort(_ context.Context, p records.Port) error {
	f.all = append(f.all, p)
	return nil
}

func (f *fakeRecords) DropPort(_ context.Context, p records.Port) error {
	f.all = slices.DeleteFunc(f.all, func(other records.Port) bool { return other == p })
	return nil
}

func TestPorts(t *testing.T) {
	const berths, hosts = 7443, 5432
	ports, first := &Ports{Records: new(fakeRecords), Reserved: func(port int) bool { return port == berths }}, map[int]int{}
	// The second round is a restart, after which nothing listens.
	for range 2 {
		for i, row := range []struct {
			instance, account string
			wanted            int
			getsIt            bool
		}{{"a", "", 80, true}, {"b", "", 80, false}, {"a", "", berths, false}, {"a", "", hosts, false}, {"c", "ada", 25, false}, {"c", "ada", 8080, true}} {
			err := ports.with(t.Context(), row.instance, row.account, func(l *ledger) error {
				port, err := l.open(t.Context(), portKey{"default/web", "TCP", row.wanted}, func(port int) error {
					return map[int]error{hosts: errors.New("in use")}[port]
				})
				if before, again := first[i]; (port == row.wanted) != row.getsIt || again && before != port {
					t.Errorf("%+v gets %d, and at first %d", row, port, before)
				}
				first[i] = port
				return err
			})
			if err != nil {
				t.Fatal(err)
			}
		}
	}
	_ = ports.with(t.Context(), "d", "ada", func(l *ledger) error {
		if none, one := l.room(terms{ofCluster: 32}), l.room(terms{ofCluster: 32, ofAccount: 3}); none > 0 || one != 1 {
			t.Errorf("an account with two ports has room for %d by default, and for %d within a quota of three", none, one)
		}
		return nil
	})
}
