// Package controllertest has what the controllers' unit tests share: a fake control API, and crashes.
package controllertest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"reflect"
	"sync"
	"testing"

	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/types"
	clienttesting "k8s.io/client-go/testing"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/client/fake"
	"sigs.k8s.io/controller-runtime/pkg/client/interceptor"

	"github.com/berth/berth/appliance/api"
)

// ErrCrashed is what every step returns from the crash until Restart.
var ErrCrashed = errors.New("the daemon has crashed")

// Steps counts a controller's side effects, and crashes after one of them. The zero value and nil never crash.
type Steps struct {
	mu                 sync.Mutex
	taken, crashAt     int
	crashed, settingUp bool
}

// Do runs one side effect. The step at which the crash comes takes effect but returns ErrCrashed, and later ones have no effect.
func (s *Steps) Do(effect func() error) error {
	if s == nil {
		return effect()
	}
	s.mu.Lock()
	before := s.crashed
	if !s.settingUp {
		s.taken++
	}
	now := !before && !s.settingUp && s.taken == s.crashAt
	s.crashed = before || now
	s.mu.Unlock()
	if before {
		return ErrCrashed
	}
	if err := effect(); !now {
		return err
	}
	return ErrCrashed
}

// SetUp runs the part of a scenario whose steps another one tests. They are not counted.
func (s *Steps) SetUp(part func()) {
	set := func(settingUp bool) {
		s.mu.Lock()
		defer s.mu.Unlock()
		s.settingUp = settingUp
	}
	set(true)
	defer set(false)
	part()
}

// Crashed reports whether the test must now throw its controller away, call Restart and make a new one.
func (s *Steps) Crashed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.crashed
}

// Restart lets steps take effect again.
func (s *Steps) Restart() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.crashed = false
}

// CrashAfterEachStep runs a scenario with a crash after its first step, then after its second, and so on until it ends before the crash.
func CrashAfterEachStep(t *testing.T, scenario func(t *testing.T, steps *Steps)) {
	t.Helper()
	for at := 1; ; at++ {
		steps := &Steps{crashAt: at}
		if !t.Run(fmt.Sprint("crash after step ", at), func(t *testing.T) { scenario(t, steps) }) {
			return
		}
		if steps.taken < at {
			if at == 1 {
				t.Error("the scenario took no step")
			}
			return
		}
	}
}

// NewAPI returns the builder of a fake control API. As the real one does, it keeps statuses apart from specs, and sets
// each object's UID, creation time and generation.
func NewAPI() *fake.ClientBuilder {
	scheme := api.NewScheme()
	// The default tracker also keeps managed fields, which takes most of a test's time.
	builder := fake.NewClientBuilder().WithScheme(scheme).WithObjectTracker(clienttesting.NewObjectTracker(scheme, serializer.NewCodecFactory(scheme).UniversalDecoder()))
	for _, kind := range scheme.AllKnownTypes() {
		if object, ok := reflect.New(kind).Interface().(client.Object); ok && reflect.ValueOf(object).Elem().FieldByName("Status").IsValid() {
			builder.WithStatusSubresource(object)
		}
	}
	spec := func(o client.Object) any { return reflect.ValueOf(o).Elem().FieldByName("Spec").Interface() }
	return builder.WithInterceptorFuncs(interceptor.Funcs{
		Create: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.CreateOption) error {
			o.SetUID(types.UID(rand.Text()))
			o.SetCreationTimestamp(metav1.Now())
			o.SetGeneration(1)
			return c.Create(ctx, o, options...)
		},
		Update: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.UpdateOption) error {
			stored := reflect.New(reflect.TypeOf(o).Elem()).Interface().(client.Object)
			if c.Get(ctx, client.ObjectKeyFromObject(o), stored) == nil && !equality.Semantic.DeepEqual(spec(o), spec(stored)) {
				o.SetGeneration(stored.GetGeneration() + 1)
			}
			return c.Update(ctx, o, options...)
		},
	})
}

// Client returns the client to give a controller, on which each write is one step. The test itself goes on using objects.
func (s *Steps) Client(objects client.WithWatch) client.WithWatch {
	return interceptor.NewClient(objects, interceptor.Funcs{
		Create: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.CreateOption) error {
			return s.Do(func() error { return c.Create(ctx, o, options...) })
		},
		Update: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.UpdateOption) error {
			return s.Do(func() error { return c.Update(ctx, o, options...) })
		},
		Patch: func(ctx context.Context, c client.WithWatch, o client.Object, patch client.Patch, options ...client.PatchOption) error {
			return s.Do(func() error { return c.Patch(ctx, o, patch, options...) })
		},
		Delete: func(ctx context.Context, c client.WithWatch, o client.Object, options ...client.DeleteOption) error {
			return s.Do(func() error { return c.Delete(ctx, o, options...) })
		},
		SubResourceUpdate: func(ctx context.Context, c client.Client, name string, o client.Object, options ...client.SubResourceUpdateOption) error {
			return s.Do(func() error { return c.SubResource(name).Update(ctx, o, options...) })
		},
		SubResourcePatch: func(ctx context.Context, c client.Client, name string, o client.Object, patch client.Patch, options ...client.SubResourcePatchOption) error {
			return s.Do(func() error { return c.SubResource(name).Patch(ctx, o, patch, options...) })
		},
	})
}
