package volumemove

import (
	"bytes"
	"io"
	"math/rand/v2"
	"strings"
	"testing"

	core "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/components/kube"
)

func TestChooseSize(t *testing.T) {
	const mebibyte = 1 << 20
	for _, c := range []struct {
		name                              string
		request, chosen, kibibytes, files int64
		// want is 0 for a refusal.
		want int64
	}{
		{"the request has room", 1024 * mebibyte, 0, 100 << 10, 10, 1024 * mebibyte},
		{"more data than the request", mebibyte, 0, 400 << 10, 10, 516 * mebibyte},
		{"many empty files", mebibyte, 0, 100, 64_000, 1266 * mebibyte},
		{"a chosen size below the request", 1 << 40, 600 * mebibyte, 400 << 10, 10, 600 * mebibyte},
		{"a chosen size below the data", 1 << 40, 400 * mebibyte, 400 << 10, 10, 0},
		{"a node that lies", mebibyte, 0, 1 << 62, 10, 0},
	} {
		if got, err := chooseSize(c.request, c.chosen, c.kibibytes, c.files); got != c.want || (err != nil) != (c.want == 0) {
			t.Errorf("%s: got %d (%v), want %d", c.name, got, err, c.want)
		}
	}
}

func TestChooseReceivers(t *testing.T) {
	node := func(labels ...string) core.Node {
		n := core.Node{ObjectMeta: metav1.ObjectMeta{Labels: map[string]string{}}}
		for _, label := range labels {
			n.Labels[label] = "true"
		}
		return n
	}
	const own, able = kube.OwnMachineLabel, kube.VolumesLabel
	for _, c := range []struct {
		name          string
		holder, other core.Node
		// want is the label that the receiver is chosen by.
		want string
	}{
		{"the holder can mount", node(own, able), node(own, able), core.LabelHostname},
		{"an old rented node", node(), node(), "none"},
		{"an old own machine beside a new one", node(own), node(own, able), own},
		{"an old own machine beside a rented node", node(own), node(able), "refused"},
	} {
		got := "none"
		if receivers, _, err := chooseReceivers(c.holder, []core.Node{c.holder, c.other}); err != nil {
			got = "refused"
		} else if len(receivers) > 0 {
			got = receivers[0].Key
		}
		if got != c.want {
			t.Errorf("%s: got %s, want %s", c.name, got, c.want)
		}
	}
}

func TestCompare(t *testing.T) {
	for _, c := range [][3]string{{"a\n2\nc\n", "b\n2\nc\n", "owners"}, {"a\n2\nc\n", "a\n3\nc\n", "hard links"}, {"a\n2\nc\n", "a\n2\nd\n", "contents"}, {"a\n2\n", "a\n2\n", "contents"}, {"", "", "names"}} {
		if err := compare(c[0], c[1]); err == nil || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("%q against %q gives %v, want a difference in %s", c[0], c[1], err, c[2])
		}
	}
}

func TestMarkerEndsAStreamHoweverItIsCut(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		var got bytes.Buffer
		want := strings.Repeat("MARK", random.IntN(20))
		stream := &untilMarker{to: &got, marker: []byte("MARKER"), reached: io.NopCloser(nil)}
		for rest := []byte(want + "MARKER"); len(rest) > 0; {
			if stream.done {
				t.Fatalf("%q ends %d bytes early", want, len(rest))
			}
			n, err := stream.Write(rest[:1+random.IntN(min(len(rest), 9))])
			if rest = rest[n:]; err != nil {
				t.Fatal(err)
			}
		}
		if got.String() != want || !stream.done {
			t.Fatalf("got %q (done: %t), want %q", &got, stream.done, want)
		}
	}
}
