//go:build linux

package faults

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"
	core "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/rest"

	"github.com/berth/berth/appliance/api"
	"github.com/berth/berth/tests/internal/rig"
)

// A call reads a key, or writes a value that no other call writes: in any case, or in place of an expected one.
type call struct{ key, value, expected string }

type answer struct {
	value string
	// refused is a conflict, and unknown a write that may take effect at any later time.
	refused, unknown bool
}

func registers() porcupine.Model {
	return porcupine.Model{
		Partition: func(history []porcupine.Operation) [][]porcupine.Operation {
			byKey := map[string][]porcupine.Operation{}
			for _, op := range history {
				byKey[op.Input.(call).key] = append(byKey[op.Input.(call).key], op)
			}
			return slices.Collect(maps.Values(byKey))
		},
		Init: func() any { return "first" },
		Step: func(state, input, output any) (bool, any) {
			switch c, a := input.(call), output.(answer); {
			case c.value == "":
				return a.value == state, state
			case c.expected != "" && c.expected != state:
				return a.refused || a.unknown, state
			default:
				return !a.refused, c.value
			}
		},
	}
}

func TestModelRefusesALostWrite(t *testing.T) {
	for read, want := range map[string]bool{"second": true, "first": false} {
		history := []porcupine.Operation{
			{Input: call{value: "second", expected: "first"}, Output: answer{}, Call: 1, Return: 2}, {Input: call{}, Output: answer{value: read}, Call: 3, Return: 4},
		}
		if got := porcupine.CheckOperations(registers(), history); got != want {
			t.Errorf("a read of %q is linearizable: %t", read, got)
		}
	}
}

// A history is what some clients have asked of a cluster.
type history struct {
	client rest.Interface
	began  time.Time

	mu                sync.Mutex
	operations        []porcupine.Operation
	answered, unknown int
}

// perform makes one call, with no retry, and returns the object if it was answered with one.
func (h *history) perform(ctx context.Context, client int, c call, version string) *core.ConfigMap {
	request := h.client.Get()
	if c.value != "" {
		request = h.client.Put().Body(register(c.key, c.value, version))
	}
	var object core.ConfigMap
	op := porcupine.Operation{ClientId: client, Input: c, Call: int64(time.Since(h.began))}
	err := request.Namespace("default").Resource("configmaps").Name(c.key).MaxRetries(0).Do(ctx).Into(&object)
	op.Return, op.Output = int64(time.Since(h.began)), answer{value: object.Data["value"], refused: apierrors.IsConflict(err)}
	settled := err == nil || apierrors.IsConflict(err) && c.expected != ""
	if !settled {
		defer time.Sleep(300 * time.Millisecond)
		op.Return, op.Output = math.MaxInt64, answer{unknown: true}
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	switch {
	case settled:
		h.operations, h.answered = append(h.operations, op), h.answered+1
	case c.value != "" && !errors.Is(err, syscall.ECONNREFUSED):
		h.operations, h.unknown = append(h.operations, op), h.unknown+1
	}
	if err != nil {
		return nil
	}
	return &object
}

func register(key, value, version string) *core.ConfigMap {
	return &core.ConfigMap{ObjectMeta: metav1.ObjectMeta{Name: key, ResourceVersion: version}, Data: map[string]string{"value": value}}
}

func (h *history) awaitMore(t *testing.T) {
	t.Helper()
	count := func() int {
		h.mu.Lock()
		defer h.mu.Unlock()
		return h.answered
	}
	want := count() + 100
	rig.Eventually(t, func() error {
		if got := count(); got < want {
			return fmt.Errorf("%d calls are answered, want %d", got, want)
		}
		return nil
	})
}

// A seed gives the calls of each client, and the order and the spacing of the kills. -run 'Linearizable/seed-7' repeats one.
func TestHistoriesAreLinearizable(t *testing.T) {
	const clients = 6
	d := serve(t, "")
	demo := d.Create("demo")
	writes := demo.StartWriter()
	kills := []func(){
		func() { d.Kill(); d = d.Serve("") },
		func() {
			rig.Check(t, syscall.Kill(rig.PIDs(d.AwaitReason("demo", api.ReasonServing))[0], syscall.SIGKILL))
		},
		func() { d.EndPostgres(syscall.SIGKILL) },
	}
	for seed := range uint64(size(1, 20)) {
		t.Run(fmt.Sprint("seed-", seed), func(t *testing.T) {
			h := &history{client: demo.Client().CoreV1().RESTClient(), began: time.Now()}
			var keys []string
			for i := range 3 {
				keys = append(keys, fmt.Sprintf("register-%d-%d", seed, i))
				_, err := configMaps(demo.Config()).Create(t.Context(), register(keys[i], "first", ""), metav1.CreateOptions{})
				rig.Check(t, err)
			}
			_, stop := flood(clients, func(ctx context.Context, client, turn int) error {
				dice := rand.New(rand.NewPCG(seed, uint64(turn*clients+client)))
				time.Sleep(time.Duration(dice.IntN(10)) * time.Millisecond)
				write := call{key: keys[dice.IntN(len(keys))], value: fmt.Sprint(client, "-", turn)}
				if dice.IntN(3) == 0 {
					h.perform(ctx, client, write, "")
				} else if read := h.perform(ctx, client, call{key: write.key}, ""); read != nil && dice.IntN(2) == 0 {
					write.expected = read.Data["value"]
					h.perform(ctx, client, write, read.ResourceVersion)
				}
				return nil
			})
			defer stop()
			dice := rand.New(rand.NewPCG(seed, math.MaxUint64))
			for _, victim := range dice.Perm(len(kills)) {
				h.awaitMore(t)
				time.Sleep(time.Duration(dice.IntN(500)) * time.Millisecond)
				kills[victim]()
			}
			h.awaitMore(t)
			stop()
			for _, key := range keys {
				if h.perform(t.Context(), 0, call{key: key}, "") == nil {
					t.Errorf("%s cannot be read in the end", key)
				}
			}
			verdict := porcupine.CheckOperationsTimeout(registers(), h.operations, rig.Patience)
			if t.Logf("%d calls were answered, and %d writes may have happened", h.answered, h.unknown); verdict != porcupine.Ok {
				t.Errorf("the history is %s:\n%v", verdict, h.operations)
			}
		})
	}
	writes.CheckKept()
}
