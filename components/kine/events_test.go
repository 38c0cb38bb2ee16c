//go:build linux

package kine_test

import (
	"context"
	"slices"
	"testing"
	"time"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer/protobuf"
	"k8s.io/client-go/kubernetes/scheme"

	"github.com/berth/berth/components/postgres/pgtest"
)

func TestEventsThatRanOutWhileClosedAreDropped(t *testing.T) {
	t.Parallel()
	const prefix = "/registry/events/default/"
	server := pgtest.Start(t, pgtest.Options(t))
	client, closeStore := open(t, server, "store")
	hour, err := client.Grant(t.Context(), 3600)
	must(t, err)
	codec := scheme.Codecs.EncoderForVersion(protobuf.NewSerializer(scheme.Scheme, scheme.Scheme), core.SchemeGroupVersion)
	old := metav1.ObjectMeta{CreationTimestamp: metav1.NewTime(time.Now().Add(-2 * time.Hour))}
	// The one that goes sorts last, so the others have been looked at by then.
	for name, event := range map[string]*core.Event{
		"new":      {ObjectMeta: metav1.ObjectMeta{CreationTimestamp: metav1.Now()}},
		"repeated": {ObjectMeta: old, LastTimestamp: metav1.Now()},
		"series":   {ObjectMeta: old, Series: &core.EventSeries{LastObservedTime: metav1.NowMicro()}},
		"stale":    {ObjectMeta: old},
	} {
		_, err := client.OptimisticPut(t.Context(), prefix+name, []byte(runtime.EncodeOrDie(codec, event)), 0, kubernetes.PutOptions{LeaseID: hour.ID})
		must(t, err)
	}
	before, err := client.KV.Get(t.Context(), prefix+"stale")
	must(t, err)
	closeStore()

	client, closeStore = open(t, server, "store")
	defer closeStore()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	<-client.Watch(ctx, prefix+"stale", clientv3.WithRev(before.Header.Revision+1))
	left, err := client.KV.Get(t.Context(), prefix, clientv3.WithPrefix())
	must(t, err)
	var names []string
	for _, kv := range left.Kvs {
		names = append(names, string(kv.Key[len(prefix):]))
	}
	if want := []string{"new", "repeated", "series"}; !slices.Equal(names, want) {
		t.Errorf("%v are left, want %v", names, want)
	}
}
