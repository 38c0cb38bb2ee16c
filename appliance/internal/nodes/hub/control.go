//go:build linux

package hub

import (
	"context"
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

const (
	maxRequest = 64 << 10
	// maxLifetime is that of a node's certificates and of its pass, unless the configuration's is shorter.
	maxLifetime = time.Hour
	maxText     = 400
	// maxStrangers is how many streams the keys without a seat have together, and strangerTime how long each lasts.
	maxStrangers = 256
	strangerTime = 30 * time.Second
)

// Refusal is an answer to a node other than "try again".
type Refusal struct {
	Status  int
	Message string
}

func (r Refusal) Error() string { return r.Message }

// A doorman keeps keys without a seat from taking the streams that the nodes need.
type doorman struct {
	net.Listener
	hub    *Hub
	places chan struct{}
}

func (d *doorman) Accept() (net.Conn, error) {
	for {
		accepted, err := d.Listener.Accept()
		if err != nil {
			return nil, err
		}
		conn := accepted.(*link.Conn)
		if _, _, seated := d.hub.find(conn.Peer()); seated {
			return conn, nil
		}
		select {
		case d.places <- struct{}{}:
			leave := sync.OnceFunc(func() { <-d.places })
			return &stranger{Conn: conn, leave: leave, limit: time.AfterFunc(strangerTime, func() { _ = conn.Reset() })}, nil
		default:
			_ = conn.Reset()
		}
	}
}

type stranger struct {
	*link.Conn
	leave func()
	limit *time.Timer
}

func (s *stranger) Close() error {
	s.limit.Stop()
	s.leave()
	return s.Conn.Close()
}

type peerKey struct{}

// A caller is the sender of a request. It has a member and a cluster on every path but that of a join.
type caller struct {
	key     link.Key
	member  Member
	cluster Cluster
}

func (h *Hub) newServer() *http.Server {
	mux := http.NewServeMux()
	mux.Handle("POST "+wire.JoinPath, h.route(false, call(func(ctx context.Context, c caller, join wire.Join) (wire.Place, error) {
		if !h.strangers.Allow() {
			return wire.Place{}, errBusy
		}
		return h.options.Join(ctx, c.key, join)
	})))
	mux.Handle("POST "+wire.CredentialsPath, h.route(true, call(h.certify)))
	mux.Handle("POST "+wire.SyncPath, h.route(true, call(func(ctx context.Context, c caller, report wire.Report) (wire.State, error) {
		if state, ok := h.sync(ctx, c.key, tame(report)); ok {
			return state, nil
		}
		return wire.State{}, errNotServing
	})))
	mux.Handle("GET "+wire.ProgramsPath+"{arch}/{kind}", h.route(true, h.listPrograms))
	mux.Handle("GET "+wire.ImagesPath+"{id}", h.route(true, func(w http.ResponseWriter, r *http.Request, c caller) error {
		if !slices.Contains(c.member.State.Images, r.PathValue("id")) {
			return Refusal{http.StatusNotFound, "the cluster has no such archive"}
		}
		http.ServeFile(w, r, c.cluster.Images.Path(r.PathValue("id")))
		return nil
	}))
	mux.Handle(wire.DownloadsPath, h.route(true, func(w http.ResponseWriter, r *http.Request, _ caller) error {
		h.options.Downloads.ServeHTTP(w, r)
		return nil
	}))
	return &http.Server{
		Handler: mux, ReadHeaderTimeout: 30 * time.Second, IdleTimeout: time.Minute, MaxHeaderBytes: 8 << 10,
		ErrorLog: slog.NewLogLogger(h.options.Log.Handler(), slog.LevelDebug),
		ConnContext: func(ctx context.Context, conn net.Conn) context.Context {
			return context.WithValue(ctx, peerKey{}, conn.RemoteAddr())
		},
	}
}

var (
	errBusy       = errors.New("the daemon is busy")
	errNotServing = errors.New("the cluster is not serving this node yet")
)

type handler func(http.ResponseWriter, *http.Request, caller) error

func (h *Hub) route(seated bool, serve handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := caller{key: r.Context().Value(peerKey{}).(link.Key)}
		var ok bool
		var err error
		if c.member, c.cluster, ok = h.find(c.key); !ok {
			w.Header().Set("Connection", "close")
		}
		if ok || !seated {
			err = serve(w, r, c)
		} else {
			err = h.explain(r.Context(), c.key)
		}
		if refusal, ok := errors.AsType[Refusal](err); ok {
			http.Error(w, refusal.Message, refusal.Status)
		} else if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}

// explain tells a key without a seat whether to wait. A node gives up only on the database's word.
func (h *Hub) explain(ctx context.Context, key link.Key) error {
	if !h.strangers.Allow() {
		return errBusy
	}
	if joined, err := h.options.Joined(ctx, key); err != nil || joined {
		return errNotServing
	}
	return Refusal{http.StatusGone, "this node was released"}
}

func call[In, Out any](do func(context.Context, caller, In) (Out, error)) handler {
	return func(w http.ResponseWriter, r *http.Request, c caller) error {
		// The server notices a caller that has gone only once the whole body is read.
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
		var input In
		if err != nil || json.Unmarshal(body, &input) != nil {
			return Refusal{http.StatusBadRequest, fmt.Sprintf("expected JSON of up to %d KiB", maxRequest>>10)}
		}
		output, err := do(r.Context(), c, input)
		if err == nil {
			_ = json.NewEncoder(w).Encode(output) // the node may have gone
		}
		return err
	}
}

// tame bounds what a node can put into objects and into other nodes' states.
func tame(report wire.Report) wire.Report {
	brief := func(text string) string { return strings.ToValidUTF8(text[:min(len(text), maxText)], "") }
	report.Step, report.Warning = brief(report.Step), brief(report.Warning)
	report.Addresses = report.Addresses[:min(len(report.Addresses), 8)]
	for sum, failure := range report.Images {
		report.Images[sum] = brief(failure)
	}
	return report
}

func (h *Hub) certify(ctx context.Context, c caller, request wire.CredentialsRequest) (wire.Credentials, error) {
	parsed, _ := x509.ParsePKIXPublicKey(request.PublicKey)
	key, ok := parsed.(*ecdsa.PublicKey)
	if !ok {
		return wire.Credentials{}, Refusal{http.StatusBadRequest, "expected an ECDSA key in PKIX form"}
	}
	node, err := h.Open(ctx)
	if err != nil {
		return wire.Credentials{}, err
	}
	id, lifetime := c.cluster.Identity, min(maxLifetime, h.options.Lifetime())
	until := time.Now().Add(lifetime)
	issued := wire.Credentials{ServerCA: id.ServerCA.CertPEM(), ClientCA: id.ClientCA.CertPEM(), Pass: node.Pass(c.key, until), Lifetime: lifetime}
	issued.Client, issued.Server, err = id.CertifyNode(c.member.Name, key, until)
	return issued, err
}

func (h *Hub) listPrograms(w http.ResponseWriter, r *http.Request, c caller) (err error) {
	var pins []wire.Program
	if arch := r.PathValue("arch"); r.PathValue("kind") == "runtime" {
		pins, err = h.options.Downloads.Runtime(arch)
	} else {
		pins, err = h.options.Downloads.Kubernetes(r.Context(), c.member.State.Version, arch)
	}
	if err == nil {
		_ = json.NewEncoder(w).Encode(pins) // the node may have gone
	}
	return err
}
