//go:build linux

package kine_test

import (
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	clientv3 "go.etcd.io/etcd/client/v3"
	"go.etcd.io/etcd/client/v3/kubernetes"
	"go.uber.org/zap"
	"golang.org/x/sync/errgroup"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/utils/clock"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres"
	"github.com/berth/berth/components/postgres/pgtest"
)

func TestMain(m *testing.M) {
	postgres.RunHelper(os.Args)
	kine.RouteLogs(slog.New(slog.DiscardHandler))
	m.Run()
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// open serves a database, and returns a client and the function that closes both.
func open(t *testing.T, server *postgres.Server, name string) (*kubernetes.Client, func()) {
	t.Helper()
	return openWith(t, server, name, kine.Options{})
}

func openWith(t *testing.T, server *postgres.Server, name string, options kine.Options) (*kubernetes.Client, func()) {
	t.Helper()
	dir, err := os.MkdirTemp("", "kine")
	must(t, err)
	socket := filepath.Join(dir, "socket")
	options.Database, options.Socket, options.Log = postgres.Database{Name: name, Create: true, Connections: 4}, socket, slog.New(slog.DiscardHandler)
	store, err := kine.Open(t.Context(), server, options)
	must(t, err)
	client, err := kubernetes.New(clientv3.Config{Endpoints: []string{"unix://" + socket}, Logger: zap.NewNop()})
	must(t, err)
	return client, func() {
		client.Close()
		store.Close()
		os.RemoveAll(dir)
	}
}

func podStorage(t *testing.T, client *kubernetes.Client) storage.Interface {
	t.Helper()
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	must(t, example.AddToScheme(scheme))
	must(t, examplev1.AddToScheme(scheme))
	codec, versioner := apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion), storage.APIObjectVersioner{}
	compactor := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	leases := etcd3.NewDefaultLeaseManagerConfig()
	leases.ReuseDurationSeconds = 1
	pods, err := etcd3.New(client, compactor, codec, func() runtime.Object { return new(example.Pod) }, func() runtime.Object { return new(example.PodList) },
		"", "/pods/", schema.GroupResource{Resource: "pods"}, suite.NewPrefixTransformer([]byte("test!"), false), leases, etcd3.NewDefaultDecoder(codec, versioner), versioner)
	must(t, err)
	t.Cleanup(pods.Close)
	return pods
}

func create(ctx context.Context, client *kubernetes.Client, key, value string) error {
	response, err := client.OptimisticPut(ctx, key, []byte(value), 0, kubernetes.PutOptions{})
	if err == nil && !response.Succeeded {
		err = fmt.Errorf("%s exists", key)
	}
	return err
}

// TestAPIServerStorageSuite runs the tests that the apiserver holds its own etcd storage to.
func TestAPIServerStorageSuite(t *testing.T) {
	type test = func(context.Context, *testing.T, storage.Interface)
	var client *kubernetes.Client
	compact := func(ctx context.Context, t *testing.T, version string) {
		revision, err := strconv.ParseInt(version, 10, 64)
		must(t, err)
		_, err = client.Compact(ctx, revision)
		must(t, err)
	}
	server := pgtest.Start(t, pgtest.Options(t))
	for name, run := range map[string]test{
		"Create": func(ctx context.Context, t *testing.T, s storage.Interface) {
			suite.RunTestCreate(ctx, t, s, func(context.Context, *testing.T, string) {})
		},
		"CreateWithTTL":            suite.RunTestCreateWithTTL,
		"CreateWithKeyExist":       suite.RunTestCreateWithKeyExist,
		"Get":                      suite.RunTestGet,
		"UnconditionalDelete":      suite.RunTestUnconditionalDelete,
		"ConditionalDelete":        suite.RunTestConditionalDelete,
		"DeleteWithSuggestion":     suite.RunTestDeleteWithSuggestion,
		"DeleteSuggestionConflict": suite.RunTestDeleteWithSuggestionAndConflict,
		"DeleteWithConflict":       suite.RunTestDeleteWithConflict,
		"DeleteOfDeleted":          suite.RunTestDeleteWithSuggestionOfDeletedObject,
		"PreconditionalDelete":     suite.RunTestPreconditionalDeleteWithSuggestion,
		"UpdateWithTTL":            suite.RunTestGuaranteedUpdateWithTTL,
		"UpdateWithConflict":       suite.RunTestGuaranteedUpdateWithConflict,
		"UpdateSuggestionConflict": suite.RunTestGuaranteedUpdateWithSuggestionAndConflict,
		"ListRecursivePrefix":      suite.RunTestGetListRecursivePrefix,
		"ListPaging":               suite.RunTestListPaging,
		"NamespaceScopedList":      suite.RunTestNamespaceScopedList,
		"Watch":                    suite.RunTestWatch,
		"DeleteTriggerWatch":       suite.RunTestDeleteTriggerWatch,
		"WatchFromNonZero":         suite.RunTestWatchFromNonZero,
		"DelayedWatchDelivery":     suite.RunTestDelayedWatchDelivery,
		"WatchContextCancel":       suite.RunTestWatchContextCancel,
		"WatchDeleteHasLatestRV":   suite.RunTestWatchDeleteEventObjectHaveLatestRV,
		"ClusterScopedWatch":       suite.RunTestClusterScopedWatch,
		"NamespaceScopedWatch":     suite.RunTestNamespaceScopedWatch,
		"WatchSemantics":           suite.RunWatchSemantics,
		"WatchInitialEvents":       suite.RunWatchSemanticInitialEventsExtended,
		"ListContinuation": func(ctx context.Context, t *testing.T, s storage.Interface) {
			suite.RunTestListContinuation(ctx, t, s, nil)
		},
		"ListContinuationWithFilter": func(ctx context.Context, t *testing.T, s storage.Interface) {
			suite.RunTestListContinuationWithFilter(ctx, t, s, nil)
		},
		"ListInconsistentContinuation": func(ctx context.Context, t *testing.T, s storage.Interface) {
			suite.RunTestListInconsistentContinuation(ctx, t, s, compact)
		},
		"WatchFromZero": func(ctx context.Context, t *testing.T, s storage.Interface) {
			suite.RunTestWatchFromZero(ctx, t, s, compact)
		},
	} {
		t.Run(name, func(t *testing.T) {
			var closeStore func()
			client, closeStore = open(t, server, strings.ToLower(name))
			t.Cleanup(closeStore)
			run(t.Context(), t, podStorage(t, client))
		})
	}
}

func TestConcurrentWritesReachALateWatchOnceAndInOrder(t *testing.T) {
	const writers, each = 16, 40
	server := pgtest.Start(t, pgtest.Options(t))
	client, closeStore := open(t, server, "store")
	var all errgroup.Group
	for w := range writers {
		all.Go(func() error {
			for i := range each {
				// The values outgrow the memory of recent events.
				if err := create(t.Context(), client, fmt.Sprintf("/keys/%d/%03d", w, i), strings.Repeat("x", 4<<10)); err != nil {
					return err
				}
			}
			return nil
		})
	}
	must(t, all.Wait())
	closeStore()

	client, closeStore = open(t, server, "store")
	defer closeStore()
	must(t, create(t.Context(), client, "/keys/last", ""))
	seen, revision := map[string]bool{}, int64(1)
	for batch := range client.Watch(t.Context(), "/keys/", clientv3.WithPrefix(), clientv3.WithRev(2)) {
		must(t, batch.Err())
		for _, event := range batch.Events {
			if revision++; event.Kv.ModRevision != revision || seen[string(event.Kv.Key)] {
				t.Fatalf("got %s at revision %d, want a new key at %d", event.Kv.Key, event.Kv.ModRevision, revision)
			}
			seen[string(event.Kv.Key)] = true
		}
		if seen["/keys/last"] {
			break
		}
	}
	if len(seen) != writers*each+1 {
		t.Errorf("the watch saw %d keys, want %d", len(seen), writers*each+1)
	}
}
