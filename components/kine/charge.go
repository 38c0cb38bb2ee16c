//go:build linux

package kine

import (
	"context"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"google.golang.org/grpc"

	"github.com/berth/berth/components/fairshare"
)

const (
	// The processor time that the daemon and PostgreSQL take for a request, and for a KiB that is written or read.
	requestWork    = 300 * time.Microsecond
	writtenKiBWork = 8 * time.Microsecond
	readKiBWork    = 3 * time.Microsecond
	// largeWrite is the size from which a write waits for its turn, for up to writePatience. All clusters' commits pass through
	// one log, so several large ones together would hold up everybody's. Heartbeats are smaller.
	largeWrite    = 64 << 10
	writePatience = time.Second
)

// chargeTo has a cluster pay for its store's requests, whether a client or one of its controllers caused them.
func chargeTo(account *fairshare.Account) grpc.UnaryServerInterceptor {
	return func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, handle grpc.UnaryHandler) (any, error) {
		written := writtenBytes(request)
		work := requestWork + time.Duration(written>>10)*writtenKiBWork
		if written >= largeWrite {
			account.Wait(ctx, work, writePatience)
			work = 0
		}
		answer, err := handle(ctx, request)
		account.Charge(work + time.Duration(readBytes(answer)>>10)*readKiBWork)
		return answer, err
	}
}

func writtenBytes(request any) (size int) {
	txn, _ := request.(*etcdserverpb.TxnRequest)
	for _, op := range txn.GetSuccess() {
		size += len(op.GetRequestPut().GetValue())
	}
	return size
}

func readBytes(answer any) (size int) {
	list, _ := answer.(*etcdserverpb.RangeResponse)
	for _, kv := range list.GetKvs() {
		size += len(kv.Key) + len(kv.Value)
	}
	return size
}
