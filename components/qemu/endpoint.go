//go:build linux

package qemu

import (
	"crypto/subtle"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"time"

	"golang.org/x/net/netutil"
	"golang.org/x/time/rate"

	"github.com/berth/berth/components/qemu/internal/report"
	"github.com/berth/berth/netns"
)

// The limits of a guest's endpoint, which only that guest can use up.
const (
	endpointPort   = 81
	maxConnections = 16
	maxBody        = 32 << 10
	callsPerSecond = 10
)

// serve opens the guest's endpoint. Its socket is inside the namespace, so the fence needs no opening for it.
func (g *guest) serve() error {
	listener, err := g.network.Listen(endpointPort)
	if err != nil {
		return err
	}
	g.server = &http.Server{
		Handler: g.endpoint(g.network), ReadTimeout: time.Minute, WriteTimeout: time.Minute, MaxHeaderBytes: maxBody,
		ErrorLog: slog.NewLogLogger(g.host.options.Log.Handler(), slog.LevelDebug),
	}
	go g.server.Serve(netutil.LimitListener(listener, maxConnections)) //nolint:errcheck // it returns only when it is closed
	return nil
}

func (g *guest) endpoint(network *netns.Guest) http.Handler {
	readAddress := func(text []byte) (string, error) { return g.readAddress(network, text) }
	routes := http.NewServeMux()
	routes.Handle("POST /v1/address", receive(g, readAddress, func(s *Status) *string { return &s.Address }))
	routes.Handle("POST /v1/host-keys", receive(g, report.HostKeys, func(s *Status) *[]HostKey { return &s.HostKeys }))
	routes.HandleFunc("GET "+TokenPath, func(w http.ResponseWriter, r *http.Request) { g.host.options.Handler(g.id).ServeHTTP(w, r) })

	want := []byte("Bearer " + g.snapshot().Secret)
	limit := rate.NewLimiter(callsPerSecond, 5*callsPerSecond)
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		switch {
		case subtle.ConstantTimeCompare([]byte(r.Header.Get("Authorization")), want) != 1:
			http.Error(w, "only root in this guest may call, with the header in /etc/berth/authorization", http.StatusUnauthorized)
		case !limit.Allow():
			http.Error(w, "too many calls: wait a second", http.StatusTooManyRequests)
		default:
			routes.ServeHTTP(w, r)
		}
	})
}

// readAddress ends a guest that Berth has booted again and that comes up under another address. The market has no way
// to change an address, so its requester would hold a contract for a guest that it cannot reach.
func (g *guest) readAddress(network *netns.Guest, text []byte) (string, error) {
	address, err := report.Address(text)
	switch r := g.snapshot(); {
	case err != nil:
		return "", err
	case r.Status.Address == "" || r.Rebooted && report.SameEndpoint(address, r.Status.Address):
		err = errors.Join(g.openDirectPort(network, address), g.update(func(r *record) { r.Rebooted, r.Reported = false, address }))
	case r.Rebooted:
		go g.giveUp("it came up under another address when it was booted again, so its requester cannot reach it")
	}
	return g.publicAddress(address), err
}

// receive fills a field of the status with the first good report. Later ones change nothing.
func receive[T string | []HostKey](g *guest, parse func([]byte) (T, error), field func(*Status) *T) http.HandlerFunc {
	return func(w http.ResponseWriter, r *http.Request) {
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxBody))
		var value T
		if err == nil {
			value, err = parse(body)
		}
		if err != nil {
			http.Error(w, err.Error(), http.StatusBadRequest)
			return
		}
		if known := g.snapshot().Status; len(*field(&known)) > 0 {
			return
		}
		err = g.update(func(r *record) {
			if len(*field(&r.Status)) == 0 {
				*field(&r.Status) = value
			}
		})
		if err != nil {
			g.host.options.Log.Error("cannot store a guest's report", "guest", g.id, "err", err)
			http.Error(w, "the report could not be stored: try again", http.StatusServiceUnavailable)
			return
		}
		g.announce()
	}
}
