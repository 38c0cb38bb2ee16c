//go:build linux

package kine

import (
	"cmp"
	"context"
	"fmt"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"
)

// A list is whole in the daemon's memory before it is sent. These bound one page, and the large lists that a store reads at once.
const (
	maxPage   = 8 << 20
	maxListed = 64 << 20
)

// small reports whether the store has held too little for any list to outgrow a page.
func (b *backend) small() bool {
	live, dead := b.history.sizes()
	return live+dead <= maxPage
}

// boundLists shortens a page of large values, after which the apiserver asks for the rest. It would not do so after a list
// without a limit, so a large one of those is refused.
func (b *backend) boundLists(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
	r, ok := request.(*etcdserverpb.RangeRequest)
	if !ok || len(r.RangeEnd) == 0 || r.KeysOnly || r.CountOnly {
		return handle(ctx, request)
	}
	most := min(cmp.Or(b.limits().MaxListed, maxListed), maxListed)
	if most >= maxPage && b.small() {
		return handle(ctx, request)
	}
	fitting, size, err := b.weigh(ctx, string(r.Key), string(r.RangeEnd), r.Limit, r.Revision)
	switch {
	case err != nil:
		return nil, err
	case size > maxPage && r.Limit > 0:
		r.Limit, size = fitting, maxPage
	case size > most && r.Limit <= 0:
		return nil, exhausted(fmt.Sprintf("this list has %d MiB, and the limit for one response is %d MiB: ask for it in pages, as with kubectl --chunk-size",
			size>>20, most>>20))
	}
	if err := b.listed.Acquire(ctx, size); err != nil {
		return nil, err
	}
	defer b.listed.Release(size)
	return handle(ctx, request)
}

// weigh returns how many keys of a list fit into a page, and the size of all its values.
func (b *backend) weigh(ctx context.Context, key, end string, limit, revision int64) (fitting, size int64, err error) {
	_, err = b.read(ctx, revision, func(at int64) (err error) {
		fitting, size, err = b.table.weigh(ctx, key, end, at, max(limit, 0))
		return err
	})
	return fitting, size, err
}
