package atproto

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func TestOnlyTheConfiguredMarketIsDialled(t *testing.T) {
	var reached atomic.Bool
	private := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Store(true) }))
	defer private.Close()
	configured := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/away":
			http.Redirect(w, r, private.URL, http.StatusFound)
		case "/huge":
			_, _ = w.Write(make([]byte, MaxBody+1))
		}
	}))
	defer configured.Close()
	network, err := NewNetwork(Access{Origins: []string{configured.URL}, Hosts: map[string]string{"Market.invalid": configured.Listener.Addr().String()}})
	if err != nil {
		t.Fatal(err)
	}
	defer network.Close()
	get := func(url string) error {
		response, err := network.HTTP.Get(url)
		if err == nil {
			defer response.Body.Close()
			_, err = io.ReadAll(response.Body)
		}
		return err
	}
	for _, url := range []string{configured.URL, "http://market.invalid", "http://PDS.market.invalid:8080"} {
		if err := get(url); err != nil {
			t.Errorf("%s: %v", url, err)
		}
	}
	for _, url := range []string{private.URL, configured.URL + "/away", strings.Replace(private.URL, "127.0.0.1", "[::ffff:127.0.0.1]", 1)} {
		if err := get(url); !errors.Is(err, ErrNotPublic) || reached.Load() {
			t.Errorf("%s: got %v, want it not dialled", url, err)
		}
	}
	if err := get(configured.URL + "/huge"); !errors.As(err, new(*http.MaxBytesError)) {
		t.Errorf("a huge answer: got %v", err)
	}
}

func TestHostTableMatchesWholeLabels(t *testing.T) {
	d := dialer{hosts: map[string]string{"market.invalid": "a:1", "one.invalid:81": "b:1"}}
	for address, want := range map[string]bool{
		"a.b.market.invalid:443": true, "one.invalid:81": true, "one.invalid:82": false, "supermarket.invalid:443": false, "market.invalid.example:443": false,
	} {
		if _, known := d.route(address); known != want {
			t.Errorf("%s: got %t", address, known)
		}
	}
}
