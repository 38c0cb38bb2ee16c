//go:build linux

package ingress

import (
	"context"
	"errors"
	"net"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/berth/berth/appliance/api"
)

func TestAccountProvesItsDomain(t *testing.T) {
	const account = "did:web:ada.example.org"
	var outage error
	zone := map[string][]string{"_berth.example.com.": {"v=spf1", "berth=" + api.Namespace(account)}, "_berth.example.net.": {"berth=" + api.Namespace("did:web:other.test")}}
	h := &hosts{account: account, held: map[string]bool{"held.example.net": false}, Options: &Options{LookupTXT: func(_ context.Context, name string) ([]string, error) {
		if outage != nil {
			return nil, outage
		} else if zone[name] == nil {
			return nil, &net.DNSError{IsNotFound: true}
		}
		return zone[name], nil
	}}}
	expect := func(proved map[string]bool) {
		t.Helper()
		for host, want := range proved {
			if err := h.prove(t.Context(), host); (err == nil) != want || err != nil && !strings.Contains(err.Error(), "_berth."+host) {
				t.Errorf("%s gives %v during the outage %v", host, err, outage)
			}
		}
	}
	expect(map[string]bool{"example.com": true, "a.shop.example.com": true, "notexample.com": false, "shop.example.net": false, "held.example.net": false})
	outage = &net.DNSError{IsTimeout: true}
	expect(map[string]bool{"example.com": false, "held.example.net": true})
}

func TestVisitorsWakeNoMoreThanFits(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := wakes{recent: map[string]reservation{}, room: func(clusters int, bytes int64) error {
			if int64(clusters)*100+bytes > 1000 {
				return errors.New("no room")
			}
			return nil
		}}
		if err := errors.Join(w.reserve("a", 400), w.reserve("b", 400), w.reserve("a", 400)); err != nil || w.reserve("c", 0) == nil {
			t.Errorf("two fit and a third does not, but that gives %v", err)
		}
		time.Sleep(2 * growthTime)
		if err := w.reserve("c", 0); err != nil {
			t.Error(err)
		}
	})
}
