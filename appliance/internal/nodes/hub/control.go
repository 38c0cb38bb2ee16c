//go:build linux

package hub

import (
	"context"
	"crypto/ecdsa"
	"crypto/x509"
	"encoding/json"
	"errors"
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
	"github.com/berth/berth/internal/refusal"
)

const (
	maxRequest = 64 << 10
	// maxLifetime is that of a node's certificates and of its pass, unless the configuration's is shorter.
	maxLifetime = time.Hour
	maxText     = 400
	// maxUnknownStreams is how many streams all unknown keys have together, and unknownStreamTimeout how long each lasts.
	maxUnknownStreams    = 256
	unknownStreamTimeout = 30 * time.Second
)

// A limitedListener keeps unknown keys from using up the streams that allowed nodes need.
type limitedListener struct {
	net.Listener
	hub   *Hub
	inUse chan struct{}
}

func (l *limitedListener) Accept() (net.Conn, error) {
	for {
		accepted, err := l.Listener.Accept()
		if err != nil {
			return nil, err
		}
		conn := accepted.(*link.Conn)
		if _, _, allowed := l.hub.find(conn.Peer()); allowed {
			return conn, nil
		}
		select {
		case l.inUse <- struct{}{}:
			release := sync.OnceFunc(func() { <-l.inUse })
			return &unknownConn{Conn: conn, release: release, limit: time.AfterFunc(unknownStreamTimeout, func() { _ = conn.Reset() })}, nil
		default:
			_ = conn.Reset()
		}
	}
}

type unknownConn struct {
	*link.Conn
	release func()
	limit   *time.Timer
}

func (s *unknownConn) Close() error {
	s.limit.Stop()
	s.release()
	return s.Conn.Close()
}

type peerKey struct{}

// A caller is the sender of a request. It has a node and a cluster on every path but that of a join.
type caller struct {
	key     link.Key
	node    Node
	cluster Cluster
}

func (h *Hub) newServer() *http.Server {
	mux := http.NewServeMux()
	mux.Handle("POST "+wire.JoinPath, h.route(false, call(func(ctx context.Context, c caller, join wire.Join) (wire.Place, error) {
		if !h.lookups.Allow() {
			return wire.Place{}, errBusy
		}
		return h.options.Joins.Join(ctx, c.key, join)
	})))
	mux.Handle("POST "+wire.CredentialsPath, h.route(true, call(h.certify)))
	mux.Handle("POST "+wire.SyncPath, h.route(true, call(func(ctx context.Context, c caller, report wire.Report) (wire.State, error) {
		if state, ok := h.sync(ctx, c.key, truncate(report)); ok {
			return state, nil
		}
		return wire.State{}, errNotServing
	})))
	mux.Handle("GET "+wire.ProgramsPath+"{arch}/{kind}", h.route(true, h.listPrograms))
	mux.Handle("GET "+wire.ImagesPath+"{id}", h.route(true, func(w http.ResponseWriter, r *http.Request, c caller) error {
		if !slices.Contains(c.node.State.Images, r.PathValue("id")) {
			return refusal.New(http.StatusNotFound, "the cluster has no such archive")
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

func (h *Hub) route(needsNode bool, serve handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		c := caller{key: r.Context().Value(peerKey{}).(link.Key)}
		var ok bool
		var err error
		if c.node, c.cluster, ok = h.find(c.key); !ok {
			w.Header().Set("Connection", "close")
		}
		if ok || !needsNode {
			err = serve(w, r, c)
		} else {
			err = h.refuseUnknown(r.Context(), c.key)
		}
		if refused := refusal.As(err); refused != nil {
			http.Error(w, refused.Message, refused.Status)
		} else if err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
}

// refuseUnknown tells an unknown key whether to wait. A node is told to give up only if the database has no record of it.
func (h *Hub) refuseUnknown(ctx context.Context, key link.Key) error {
	if !h.lookups.Allow() {
		return errBusy
	}
	if joined, err := h.options.Joins.Joined(ctx, key); err != nil || joined {
		return errNotServing
	}
	return refusal.New(http.StatusGone, "this node was released")
}

func call[In, Out any](do func(context.Context, caller, In) (Out, error)) handler {
	return func(w http.ResponseWriter, r *http.Request, c caller) error {
		// The server notices a caller that has gone only once the whole body is read.
		body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxRequest))
		var input In
		if err != nil || json.Unmarshal(body, &input) != nil {
			return refusal.New(http.StatusBadRequest, "expected JSON of up to %d KiB", maxRequest>>10)
		}
		output, err := do(r.Context(), c, input)
		if err == nil {
			_ = json.NewEncoder(w).Encode(output) // the node may have gone
		}
		return err
	}
}

// truncate bounds what a node can put into objects and into other nodes' states.
func truncate(report wire.Report) wire.Report {
	brief := func(text string) string { return strings.ToValidUTF8(text[:min(len(text), maxText)], "") }
	report.Step, report.Warning, report.Mounter = brief(report.Step), brief(report.Warning), brief(report.Mounter)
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
		return wire.Credentials{}, refusal.New(http.StatusBadRequest, "expected an ECDSA key in PKIX form")
	}
	node, err := h.open(ctx)
	if err != nil {
		return wire.Credentials{}, err
	}
	id, lifetime := c.cluster.Identity, min(maxLifetime, h.options.Lifetime())
	until := time.Now().Add(lifetime)
	issued := wire.Credentials{ServerCA: id.ServerCA.CertPEM(), ClientCA: id.ClientCA.CertPEM(), Pass: node.Pass(c.key, until), Lifetime: lifetime}
	issued.Client, issued.Server, err = id.CertifyNode(c.node.Name, key, until)
	return issued, err
}

func (h *Hub) listPrograms(w http.ResponseWriter, r *http.Request, c caller) (err error) {
	var pins []wire.Program
	if arch := r.PathValue("arch"); r.PathValue("kind") == "runtime" {
		pins, err = h.options.Downloads.Runtime(arch)
	} else {
		pins, err = h.options.Downloads.Kubernetes(r.Context(), c.node.State.Version, arch)
	}
	if err == nil {
		_ = json.NewEncoder(w).Encode(pins) // the node may have gone
	}
	return err
}
