//go:build linux

package kine

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"go.etcd.io/etcd/api/v3/etcdserverpb"
	"go.etcd.io/etcd/api/v3/mvccpb"

	"github.com/berth/berth/components/fairshare"
)

// The clock is synctest's, so only waits take time.
func TestAllRequestsAreChargedAndOnlyLargeWritesWait(t *testing.T) {
	write := func(size int) any {
		put := &etcdserverpb.RequestOp_RequestPut{RequestPut: &etcdserverpb.PutRequest{Value: make([]byte, size)}}
		return &etcdserverpb.TxnRequest{Success: []*etcdserverpb.RequestOp{{Request: put}}}
	}
	for name, c := range map[string]struct {
		request, answer any
		count           int
		waits           bool
	}{
		"heartbeats":   {request: write(500), count: 500},
		"large writes": {request: write(1 << 20), count: 10, waits: true},
		"large lists":  {request: new(etcdserverpb.RangeRequest), answer: &etcdserverpb.RangeResponse{Kvs: []*mvccpb.KeyValue{{Value: make([]byte, 8<<20)}}}, count: 5},
	} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				host := fairshare.NewHost(fairshare.Options{Processors: 2, Limit: func() float64 { return 1 }, Waited: func(time.Duration) {}})
				host.NewAccount().Admit(t.Context(), 0)
				account, began := host.NewAccount(), time.Now()
				for range c.count {
					if _, err := chargeTo(account)(t.Context(), c.request, nil, func(context.Context, any) (any, error) { return c.answer, nil }); err != nil {
						t.Fatal(err)
					}
				}
				if waited := time.Since(began); waited > 0 != c.waits {
					t.Errorf("they wait for %s, want a wait: %t", waited, c.waits)
				}
				began = time.Now()
				if account.Admit(t.Context(), 0); time.Since(began) == 0 {
					t.Error("the cluster's next request does not wait")
				}
			})
		})
	}
}
