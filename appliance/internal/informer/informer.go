// Package informer watches the objects of one kind in a tenant's cluster, and keeps only what a decision needs of each.
package informer

import (
	"context"
	"errors"
	"fmt"
	"reflect"
	"sync/atomic"

	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/fields"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/watch"
	"k8s.io/client-go/tools/cache"
)

// ErrNotSynced reports a list that has not arrived yet.
var ErrNotSynced = errors.New("the cluster's objects are still being read")

// An entry is what is kept of one object. ok is false if the object is of no interest.
type entry[T any] struct {
	metav1.ObjectMeta
	value T
	ok    bool
}

// Cache has a value for each object of one kind. It is safe for concurrent use.
type Cache[T any] struct {
	store   cache.Store
	synced  func() bool
	failure atomic.Pointer[error]
}

// List returns the values. If the cache is not current it sets err, so that several lists can share one check.
func (c *Cache[T]) List(err *error) (values []T) {
	if failure := c.failure.Load(); failure != nil && *failure != nil {
		*err = fmt.Errorf("read the cluster's objects: %w", *failure)
	} else if !c.synced() && *err == nil {
		*err = ErrNotSynced
	}
	for _, item := range c.store.List() {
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

// Start watches one kind until ctx ends. It caches what reduce returns for each object, unless reduce returns false.
// changed is called when a cached value changes, and must not block.
func Start[O any, P interface {
	*O
	runtime.Object
	metav1.Object
}, L runtime.Object, T any](ctx context.Context, from source[L], reduce func(P) (T, bool), changed func()) *Cache[T] {
	c := new(Cache[T])
	recordError := func(err error) {
		if before := c.failure.Swap(&err); (before == nil || *before == nil) != (err == nil) {
			changed()
		}
	}
	notify := func(item any) {
		if e, known := item.(*entry[T]); !known || e.ok {
			changed()
		}
	}
	store, informer := cache.NewInformerWithOptions(cache.InformerOptions{
		ObjectType: P(new(O)),
		ListerWatcher: &cache.ListWatch{
			ListWithContextFunc: func(ctx context.Context, options metav1.ListOptions) (runtime.Object, error) {
				list, err := from.List(ctx, options)
				recordError(err)
				return list, err
			},
			WatchFuncWithContext: func(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
				events, err := from.Watch(ctx, options)
				recordError(err)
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
		Handler: cache.ResourceEventHandlerFuncs{AddFunc: notify, DeleteFunc: notify, UpdateFunc: func(before, after any) {
			if a, b := before.(*entry[T]), after.(*entry[T]); a.ok != b.ok || !reflect.DeepEqual(a.value, b.value) {
				changed()
			}
		}},
	})
	c.store, c.synced = store, informer.HasSynced
	go informer.RunWithContext(ctx)
	go func() {
		if cache.WaitForCacheSync(ctx.Done(), informer.HasSynced) {
			changed()
		}
	}()
	return c
}

// Named narrows a kind to the one object with a name.
func Named[L runtime.Object](from source[L], name string) source[L] {
	return named[L]{from, fields.OneTermEqualSelector("metadata.name", name).String()}
}

type named[L runtime.Object] struct {
	from     source[L]
	selector string
}

func (n named[L]) List(ctx context.Context, options metav1.ListOptions) (L, error) {
	options.FieldSelector = n.selector
	return n.from.List(ctx, options)
}

func (n named[L]) Watch(ctx context.Context, options metav1.ListOptions) (watch.Interface, error) {
	options.FieldSelector = n.selector
	return n.from.Watch(ctx, options)
}
