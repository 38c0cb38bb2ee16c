//go:build linux

package hub

import (
	"context"
	"io"
	"net"
	"sync"
	"time"

	"github.com/berth/berth/appliance/internal/nodes/wire"
	"github.com/berth/berth/components/link"
)

// Volumes is the server of a cluster's volumes.
type Volumes interface {
	Serve(conn net.Conn, node string)
}

func (h *Hub) forwardToVolumes(conn net.Conn) {
	if node, cluster, ok := h.find(conn.(*link.Conn).Peer()); ok {
		go cluster.Volumes.Serve(conn, node.Name)
	} else {
		_ = conn.(*link.Conn).Reset()
	}
}

// SyncVolumes asks nodes to write out what their pods have not synced, and waits for a while. A node that is away or slow
// loses no more than in a power cut.
func (h *Hub) SyncVolumes(ctx context.Context, instance string, nodes []string) {
	ctx, cancel := context.WithTimeout(ctx, wire.VolumeSyncTimeout)
	defer cancel()
	var syncs sync.WaitGroup
	for _, name := range nodes {
		syncs.Go(func() {
			to, err := h.choose(instance, name)
			if err != nil {
				return
			}
			conn, err := h.dial(ctx, to.Node, wire.VolumeSyncService)
			if err != nil {
				return
			}
			defer conn.Reset() //nolint:errcheck // it has served
			defer context.AfterFunc(ctx, func() { _ = conn.SetDeadline(time.Now()) })()
			_, _ = io.ReadFull(conn, make([]byte, 1))
		})
	}
	syncs.Wait()
}
