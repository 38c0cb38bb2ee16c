//go:build linux

package kine_test

import (
	"context"
	"errors"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"go.etcd.io/etcd/client/v3/kubernetes"
	"k8s.io/apimachinery/pkg/api/apitesting"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/schema"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/apiserver/pkg/apis/example"
	examplev1 "k8s.io/apiserver/pkg/apis/example/v1"
	"k8s.io/apiserver/pkg/storage"
	"k8s.io/apiserver/pkg/storage/etcd3"
	suite "k8s.io/apiserver/pkg/storage/testing"
	"k8s.io/apiserver/pkg/storage/value"
	"k8s.io/utils/clock"

	"github.com/berth/berth/components/kine"
	"github.com/berth/berth/components/postgres/pgtest"
)

// pods is the apiserver's own etcd storage on a store, with the hooks that the suite asks for.
type pods struct {
	storage.Interface
	client  *kubernetes.Client
	lists   *suite.KubernetesRecorder
	codec   runtime.Codec
	current atomic.Pointer[value.Transformer]
}

func newPods(t *testing.T, client *kubernetes.Client) *pods {
	t.Helper()
	scheme := runtime.NewScheme()
	metav1.AddToGroupVersion(scheme, metav1.SchemeGroupVersion)
	must(t, errors.Join(example.AddToScheme(scheme), examplev1.AddToScheme(scheme)))
	p := &pods{
		client: client, lists: suite.NewKubernetesRecorder(client.Kubernetes),
		codec: apitesting.TestCodec(serializer.NewCodecFactory(scheme), examplev1.SchemeGroupVersion),
	}
	client.Kubernetes, client.KV = p.lists, suite.NewKVRecorder(client.KV, p.lists)
	p.UpdatePrefixTransformer(func(plain *suite.PrefixTransformer) value.Transformer { return plain })
	compactor := etcd3.NewCompactor(client.Client, 0, clock.RealClock{}, nil)
	t.Cleanup(compactor.Stop)
	leases, versioner := etcd3.NewDefaultLeaseManagerConfig(), storage.APIObjectVersioner{}
	leases.ReuseDurationSeconds = 1
	store, err := etcd3.New(client, compactor, p.codec, func() runtime.Object { return new(example.Pod) }, func() runtime.Object { return new(example.PodList) },
		"", "/pods/", schema.GroupResource{Resource: "pods"}, p, leases, etcd3.NewDefaultDecoder(p.codec, versioner), versioner)
	must(t, err)
	t.Cleanup(store.Close)
	p.Interface = store
	return p
}

func (p *pods) TransformFromStorage(ctx context.Context, data []byte, about value.Context) ([]byte, bool, error) {
	return (*p.current.Load()).TransformFromStorage(ctx, data, about)
}

func (p *pods) TransformToStorage(ctx context.Context, data []byte, about value.Context) ([]byte, error) {
	return (*p.current.Load()).TransformToStorage(ctx, data, about)
}

func (p *pods) UpdatePrefixTransformer(modify suite.PrefixTransformerModifier) func() {
	before := p.current.Swap(new(modify(suite.NewPrefixTransformer([]byte("test!"), false))))
	return func() { p.current.Store(before) }
}

func (p *pods) advance(ctx context.Context, t *testing.T) int64 {
	answer, err := p.client.KV.Put(ctx, "/elsewhere", "x")
	must(t, err)
	return answer.Header.Revision
}

// compact goes the apiserver's way, through a key that it also watches.
func (p *pods) compact(ctx context.Context, t *testing.T, version string) {
	revision, err := strconv.ParseInt(version, 10, 64)
	must(t, err)
	var turn int64
	must(t, wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, time.Minute, true, func(ctx context.Context) (bool, error) {
		var done int64
		turn, _, done, err = etcd3.Compact(ctx, p.client.Client, turn, revision)
		return done == revision, err
	}))
	must(t, wait.PollUntilContextTimeout(ctx, 20*time.Millisecond, time.Minute, true, func(context.Context) (bool, error) {
		return p.CompactRevision() == revision, nil
	}))
}

func (p *pods) holds(ctx context.Context, t *testing.T, key string) {
	answer, err := p.client.Get(ctx, key, kubernetes.GetOptions{})
	if must(t, err); answer.KV == nil || !strings.HasPrefix(string(answer.KV.Value), "test!") {
		t.Errorf("%s is stored as %v", key, answer.KV)
	}
}

type suiteCase = func(context.Context, *testing.T, *pods)

func plain(run func(context.Context, *testing.T, storage.Interface)) suiteCase {
	return func(ctx context.Context, t *testing.T, p *pods) { run(ctx, t, p) }
}

func transforming(run func(context.Context, *testing.T, suite.InterfaceWithPrefixTransformer)) suiteCase {
	return func(ctx context.Context, t *testing.T, p *pods) { run(ctx, t, p) }
}

func paging(run func(context.Context, *testing.T, storage.Interface, suite.CallsValidation)) suiteCase {
	return func(ctx context.Context, t *testing.T, p *pods) { run(ctx, t, p, nil) }
}

func compacting(run func(context.Context, *testing.T, storage.Interface, suite.Compaction)) suiteCase {
	return func(ctx context.Context, t *testing.T, p *pods) { run(ctx, t, p, p.compact) }
}

// TestAPIServerStorageSuite runs the tests that the apiserver holds its own etcd storage to. These cannot apply:
//   - WatchWithUnsafeDelete, GetListWithErrorAggregation, GetListWithoutErrorAggregation and the three with
//     ExpectedTransformOrDecodeError in their names are about deleting corrupt objects, a feature gate that Berth's clusters leave off.
//   - OptionalWatchBookmarksWithCorrectResourceVersion is for the watch cache, and is not run on etcd either.
func TestAPIServerStorageSuite(t *testing.T) {
	server := pgtest.Start(t, pgtest.Options(t))
	for name, run := range map[string]suiteCase{
		"CreateWithTTL":                              plain(suite.RunTestCreateWithTTL),
		"CreateWithKeyExist":                         plain(suite.RunTestCreateWithKeyExist),
		"Get":                                        plain(suite.RunTestGet),
		"KeySchema":                                  plain(suite.RunTestKeySchema),
		"UnconditionalDelete":                        plain(suite.RunTestUnconditionalDelete),
		"ConditionalDelete":                          plain(suite.RunTestConditionalDelete),
		"DeleteWithSuggestion":                       plain(suite.RunTestDeleteWithSuggestion),
		"DeleteWithSuggestionAndConflict":            plain(suite.RunTestDeleteWithSuggestionAndConflict),
		"DeleteWithConflict":                         plain(suite.RunTestDeleteWithConflict),
		"DeleteWithSuggestionOfDeletedObject":        plain(suite.RunTestDeleteWithSuggestionOfDeletedObject),
		"ValidateDeletionWithSuggestion":             plain(suite.RunTestValidateDeletionWithSuggestion),
		"ValidateDeletionWithOnlySuggestionValid":    plain(suite.RunTestValidateDeletionWithOnlySuggestionValid),
		"PreconditionalDeleteWithSuggestion":         plain(suite.RunTestPreconditionalDeleteWithSuggestion),
		"PreconditionalDeleteWithOnlySuggestionPass": plain(suite.RunTestPreconditionalDeleteWithOnlySuggestionPass),
		"GuaranteedUpdateWithTTL":                    plain(suite.RunTestGuaranteedUpdateWithTTL),
		"GuaranteedUpdateWithConflict":               plain(suite.RunTestGuaranteedUpdateWithConflict),
		"GuaranteedUpdateWithSuggestionAndConflict":  plain(suite.RunTestGuaranteedUpdateWithSuggestionAndConflict),
		"GetListRecursivePrefix":                     plain(suite.RunTestGetListRecursivePrefix),
		"ListPaging":                                 plain(suite.RunTestListPaging),
		"NamespaceScopedList":                        plain(suite.RunTestNamespaceScopedList),
		"Watch":                                      plain(suite.RunTestWatch),
		"DeleteTriggerWatch":                         plain(suite.RunTestDeleteTriggerWatch),
		"WatchFromNonZero":                           plain(suite.RunTestWatchFromNonZero),
		"DelayedWatchDelivery":                       plain(suite.RunTestDelayedWatchDelivery),
		"WatchContextCancel":                         plain(suite.RunTestWatchContextCancel),
		"WatcherTimeout":                             plain(suite.RunTestWatcherTimeout),
		"WatchDeleteEventObjectHaveLatestRV":         plain(suite.RunTestWatchDeleteEventObjectHaveLatestRV),
		"WatchInitializationSignal":                  plain(suite.RunTestWatchInitializationSignal),
		"ClusterScopedWatch":                         plain(suite.RunTestClusterScopedWatch),
		"NamespaceScopedWatch":                       plain(suite.RunTestNamespaceScopedWatch),
		"SendInitialEventsBackwardCompatibility":     plain(suite.RunSendInitialEventsBackwardCompatibility),
		"WatchSemantics":                             plain(suite.RunWatchSemantics),
		"WatchSemanticInitialEventsExtended":         plain(suite.RunWatchSemanticInitialEventsExtended),
		"WatchListMatchSingle":                       plain(suite.RunWatchListMatchSingle),
		"ListResourceVersionMatch":                   transforming(suite.RunTestListResourceVersionMatch),
		"GuaranteedUpdateChecksStoredData":           transforming(suite.RunTestGuaranteedUpdateChecksStoredData),
		"TransformationFailure":                      transforming(suite.RunTestTransformationFailure),
		"WatchError":                                 transforming(suite.RunTestWatchError),
		"WatchErrorIsBlockingFurtherEvents":          transforming(suite.RunWatchErrorIsBlockingFurtherEvents),
		"ListContinuation":                           paging(suite.RunTestListContinuation),
		"ListContinuationWithFilter":                 paging(suite.RunTestListContinuationWithFilter),
		"ListPaginationRareObject":                   paging(suite.RunTestListPaginationRareObject),
		"ListInconsistentContinuation":               compacting(suite.RunTestListInconsistentContinuation),
		"WatchFromZero":                              compacting(suite.RunTestWatchFromZero),

		"Create":           func(ctx context.Context, t *testing.T, p *pods) { suite.RunTestCreate(ctx, t, p, p.holds) },
		"GuaranteedUpdate": func(ctx context.Context, t *testing.T, p *pods) { suite.RunTestGuaranteedUpdate(ctx, t, p, p.holds) },
		"List": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunTestList(ctx, t, p, p.compact, false, p.lists)
		},
		"Stats": func(ctx context.Context, t *testing.T, p *pods) { suite.RunTestStats(ctx, t, p, p.codec, p, false) },
		"ConsistentList": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunTestConsistentList(ctx, t, p, p.advance, false, true, false)
		},
		"GetListNonRecursive": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunTestGetListNonRecursive(ctx, t, p.advance, p)
		},
		"CompactRevision": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunTestCompactRevision(ctx, t, p, p.advance, p.compact)
		},
		"ProgressNotify": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunOptionalTestProgressNotify(ctx, t, p, p.advance)
		},
		"WatchDispatchBookmarkEvents": func(ctx context.Context, t *testing.T, p *pods) {
			suite.RunTestWatchDispatchBookmarkEvents(ctx, t, p, false)
		},
	} {
		t.Run(name, func(t *testing.T) {
			// Get must read an object before its time to live ends, and the other three set a feature gate of the whole process.
			if name != "Get" && !strings.HasPrefix(name, "WatchSemantic") && name != "WatchListMatchSingle" {
				t.Parallel()
			}
			client, closeStore := openWith(t, server, strings.ToLower(name), kine.Options{ProgressInterval: 5 * time.Second})
			t.Cleanup(closeStore)
			run(t.Context(), t, newPods(t, client))
		})
	}
}
