// Package view follows the objects of a cluster that its nodes depend on, and keeps only what the decisions need of each.
package view

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/tools/cache"

	"github.com/berth/berth/appliance/internal/nodes/scaling"
)

// ErrUnread reports a list that has not arrived yet.
var ErrUnread = errors.New("the cluster's objects are still being read")

// View is the cluster at one moment.
type View struct {
	Nodes     map[string]Node
	Pods      []scaling.Pod
	Workloads []scaling.Workload
	// Overhead is what the DaemonSets take on every node.
	Overhead scaling.Size
	// Volumes and Requests are those of Berth's provisioner.
	Volumes  []Volume
	Requests []Request
}

// Watcher keeps a View current. It is safe for concurrent use.
type Watcher struct {
	nodes                           *mirror[Node]
	pods                            *mirror[pod]
	deployments, statefulSets, jobs *mirror[scaling.Workload]
	daemonSets                      *mirror[scaling.Size]
	volumes                         *mirror[Volume]
	requests                        *mirror[Request]
}

// Watch follows a cluster until ctx ends. changed must not block.
func Watch(ctx context.Context, client kubernetes.Interface, changed func()) *Watcher {
	core, apps := client.CoreV1(), client.AppsV1()
	return &Watcher{
		nodes:        follow(ctx, core.Nodes(), reduceNode, changed),
		pods:         follow(ctx, core.Pods(""), reducePod, changed),
		deployments:  follow(ctx, apps.Deployments(""), reduceDeployment, changed),
		statefulSets: follow(ctx, apps.StatefulSets(""), reduceStatefulSet, changed),
		jobs:         follow(ctx, client.BatchV1().Jobs(""), reduceJob, changed),
		daemonSets:   follow(ctx, apps.DaemonSets(""), reduceDaemonSet, changed),
		volumes:      follow(ctx, core.PersistentVolumes(), reduceVolume, changed),
		requests:     follow(ctx, core.PersistentVolumeClaims(""), reduceRequest, changed),
	}
}

// View returns the cluster as it is now. A list that cannot be read is an error, never an empty one.
func (w *Watcher) View() (*View, error) {
	var err error
	v := &View{Nodes: map[string]Node{}, Volumes: w.volumes.all(&err), Requests: w.requests.all(&err)}
	v.Workloads = slices.Concat(w.deployments.all(&err), w.statefulSets.all(&err), w.jobs.all(&err))
	for _, node := range w.nodes.all(&err) {
		v.Nodes[node.Name] = node
	}
	for _, size := range w.daemonSets.all(&err) {
		v.Overhead = v.Overhead.Plus(size)
	}
	requests := map[string]Request{}
	for _, request := range v.Requests {
		requests[request.Namespace+"/"+request.Name] = request
	}
	for _, p := range w.pods.all(&err) {
		v.Pods = append(v.Pods, p.with(requests))
	}
	if err != nil {
		return nil, err
	}
	return v, nil
}

// An entry is what is kept of one object. ok is false if the object is of no interest.
type entry[T any] struct {
	metav1.ObjectMeta
	value T
	ok    bool
}

type mirror[T any] struct {
	store   cache.Store
	synced  func() bool
	failure atomic.Pointer[error]
}

// all returns the values, or sets err.
func (m *mirror[T]) all(err *error) (values []T) {
	if failure := m.failure.Load(); failure != nil && *failure != nil {
		*err = fmt.Errorf("read the cluster's objects: %w", *failure)
	} else if !m.synced() && *err == nil {
		*err = ErrUnread
	}
	for _, item := range m.store.List() {
		if e := item.(*entry[T]); e.ok {
			values = append(values, e.value)
		}
	}
	return values
}

type source[L runtime.Object] interface {
	List(context.Context, metav1.ListOptions) (L, error)
	Watch(context.Context, metav1.ListOptions) (watch.Interface, error)
}

func follow[O any, P interface {
	*O
	runtime.Object
	metav1.Object
}, L runtime.Object, T any](ctx context.Context, from source[L], reduce func(P) (T, bool), changed func()) *mirror[T] {
	m := new(mirror[T])
	note := func(err error) {
		if before := m.failure.Swap(&err); (before == nil || *before == nil) != (err == nil) {
			changed()
		}
	}
	matters := func(item any) {
		if e, known := item.(*entry[T]); !known || e.ok {
			changed()
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: P(new(O)),
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				list, err := from.List(ctx, options)
				note(err)
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				events, err := from.Watch(ctx, options)
				note(err)
				return events, err
			},
		},
		Transform: func(item any) (any, error) {
			object, whole := item.(P)
			if !whole {
				return item, nil
			}
			e := &entry[T]{ObjectMeta: metav1.ObjectMeta{Namespace: object.GetNamespace(), Name: object.GetName(), ResourceVersion: object.GetResourceVersion()}}
			e.value, e.ok = reduce(object)
			return e, nil
		},
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: matters, DeleteFunc: matters, UpdateFunc: func(before, after any) {
			if a, b := before.(*entry[T]), after.(*entry[T]); a.ok != b.ok || !reflect.DeepEqual(a.value, b.value) {
				changed()
			}
		}},
	})
	m.store, m.synced = store, informer.HasSynced
	go informer.RunWithContext(ctx)
	go func() {
		if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
			changed()
		}
	}()
	return m
}
