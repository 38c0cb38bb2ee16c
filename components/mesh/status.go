//go:build linux

package mesh

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/netip"
	"slices"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/berth/berth/components/link"
)

type dropReason int

const (
	dropNoPeer      dropReason = iota // no peer has the destination
	dropQueueFull                     // the peer takes packets too slowly
	dropUnreachable                   // the peer could not be dialled, or its stream broke
	dropStranger                      // a whole stream, from a key that is no peer's
	dropMalformed
	dropSource      // outside the sender's range
	dropDestination // outside this node's range
	dropKernel      // the device refused it
	dropReasons
)

func (r dropReason) String() string {
	return [dropReasons]string{"no_peer", "queue_full", "unreachable", "stranger", "malformed", "source", "destination", "kernel"}[r]
}

// A path is how packets get to a peer.
type path string

const (
	pathIdle    path = "idle"
	pathDirect  path = "direct"
	pathRelayed path = "relayed"
)

func pathOf(stream *link.Conn) path {
	switch {
	case stream == nil:
		return pathIdle
	case stream.Relayed():
		return pathRelayed
	}
	return pathDirect
}

type status struct {
	Range netip.Prefix      `json:"range"`
	Peers []peerStatus      `json:"peers"`
	Drops map[string]uint64 `json:"drops"`
}

// In a peerStatus, TCP segments that travel as one count as one packet.
type peerStatus struct {
	Name  string       `json:"name"`
	Range netip.Prefix `json:"range"`
	Path  path         `json:"path"`
	// LastError is empty again once the peer is reached.
	LastError       string `json:"lastError,omitempty"`
	SentPackets     uint64 `json:"sentPackets"`
	SentBytes       uint64 `json:"sentBytes"`
	ReceivedPackets uint64 `json:"receivedPackets"`
	ReceivedBytes   uint64 `json:"receivedBytes"`
	DroppedPackets  uint64 `json:"droppedPackets"`
}

func (m *Mesh) status() status {
	s := status{Range: m.options.Range, Peers: []peerStatus{}, Drops: map[string]uint64{}}
	for reason := range dropReasons {
		s.Drops[reason.String()] = m.drops[reason].Load()
	}
	for _, p := range *m.peers.Load() {
		s.Peers = append(s.Peers, p.status())
	}
	slices.SortFunc(s.Peers, func(a, b peerStatus) int { return cmp.Compare(a.Name, b.Name) })
	return s
}

func (p *peer) status() peerStatus {
	p.mu.Lock()
	defer p.mu.Unlock()
	s := peerStatus{
		Name: p.Name, Range: p.Range, Path: pathOf(p.outbound), DroppedPackets: p.dropped.Load(),
		SentPackets: p.sent.packets.Load(), SentBytes: p.sent.bytes.Load(),
		ReceivedPackets: p.received.packets.Load(), ReceivedBytes: p.received.bytes.Load(),
	}
	if p.lastError != nil {
		s.LastError = p.lastError.Error()
	}
	return s
}

// Handler serves /status as JSON, /metrics, and /healthz, which fails when this end has stopped but not for a peer's sake.
func (m *Mesh) Handler() http.Handler {
	registry := prometheus.NewRegistry()
	registry.MustRegister(prometheus.CollectorFunc(m.collect))
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /status", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		_ = json.NewEncoder(w).Encode(m.status()) // only the client can fail it
	})
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if failure := m.failure.Load(); failure != nil {
			http.Error(w, (*failure).Error(), http.StatusServiceUnavailable)
			return
		}
		fmt.Fprintln(w, "ok")
	})
	return mux
}

func (m *Mesh) collect(metrics chan<- prometheus.Metric) {
	drops := prometheus.NewDesc("berth_mesh_drops_total", "Packets dropped, or for strangers, streams refused.", []string{"reason"}, nil)
	paths := prometheus.NewDesc("berth_mesh_peer_path", "1 for the path by which a peer is reached.", []string{"peer", "path"}, nil)
	packets := prometheus.NewDesc("berth_mesh_packets_total", "Packets carried.", []string{"peer", "direction"}, nil)
	bytes := prometheus.NewDesc("berth_mesh_bytes_total", "Bytes of the packets carried.", []string{"peer", "direction"}, nil)
	count := func(desc *prometheus.Desc, value uint64, labels ...string) {
		metrics <- prometheus.MustNewConstMetric(desc, prometheus.CounterValue, float64(value), labels...)
	}
	s := m.status()
	for reason, value := range s.Drops {
		count(drops, value, reason)
	}
	for _, p := range s.Peers {
		metrics <- prometheus.MustNewConstMetric(paths, prometheus.GaugeValue, 1, p.Name, string(p.Path))
		count(packets, p.SentPackets, p.Name, "sent")
		count(packets, p.ReceivedPackets, p.Name, "received")
		count(bytes, p.SentBytes, p.Name, "sent")
		count(bytes, p.ReceivedBytes, p.Name, "received")
	}
}
