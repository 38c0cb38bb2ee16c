//go:build linux

// Package browser drives a headless Chromium on a test host.
package browser

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"strings"

	"github.com/chromedp/chromedp"

	"github.com/berth/berth/tests/internal/rig"
)

// Browser is one profile with one tab.
type Browser struct {
	*rig.Host
	// Context is the tab's, for chromedp.
	Context context.Context
}

// Start runs a browser until the test ends. It trusts any certificate.
func Start(h *rig.Host) *Browser {
	t := h.T
	t.Helper()
	program, errProgram := exec.LookPath("chromium")
	nsenter, err := exec.LookPath("nsenter")
	if errProgram != nil || err != nil {
		t.Fatalf("%v %v: run make test-tools", errProgram, err)
	}
	options := append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(program), chromedp.UserDataDir(t.TempDir()), chromedp.StartTimeout(rig.Patience), chromedp.IgnoreCertErrors, chromedp.DisableGPU,
		chromedp.NoSandbox, // the rig needs root, as which Chromium has none
		// Only the network service is on the host. A browser that saw each cluster's or guest's link appear would drop its requests.
		chromedp.Flag("enable-features", "NetworkService"), chromedp.Flag("utility-cmd-prefix", fmt.Sprintf("%s --net=/proc/%d/fd/%d", nsenter, os.Getpid(), h.FD())))
	allocated, stop := chromedp.NewExecAllocator(context.Background(), options...)
	tab, closeTab := chromedp.NewContext(allocated)
	t.Cleanup(func() {
		_ = chromedp.Cancel(tab) // in good order, so that nothing writes to its directory afterwards
		closeTab()
		stop()
	})
	rig.Check(t, chromedp.Do(tab))
	return &Browser{Host: h, Context: tab}
}

// Do performs steps, and fails the test with the page's text if they outlast its patience.
func (b *Browser) Do(steps ...chromedp.Action[chromedp.Void]) {
	b.T.Helper()
	ctx, cancel := context.WithTimeout(b.Context, rig.Patience)
	defer cancel()
	if err := chromedp.Do(ctx, steps...); err != nil {
		b.T.Fatalf("%v; the page says:\n%s", err, b.Text())
	}
}

// Try evaluates an expression, awaits it if it is a promise, and returns its value as text.
func (b *Browser) Try(format string, args ...any) (string, error) {
	ctx, cancel := context.WithTimeout(b.Context, rig.Patience)
	defer cancel()
	literals := make([]any, len(args))
	for i, arg := range args {
		literals[i], _ = json.Marshal(arg) // the tests pass plain values
	}
	return chromedp.Run(ctx, chromedp.Evaluate[string]("(async () => String(await ("+fmt.Sprintf(format, literals...)+")))()", chromedp.EvalAwaitPromise))
}

// Eval is Try for an expression that must succeed. Each %s becomes its argument as a literal.
func (b *Browser) Eval(format string, args ...any) string {
	b.T.Helper()
	value, err := b.Try(format, args...)
	rig.Check(b.T, err)
	return value
}

// Text returns the page's address and what it shows. While a page loads, it is empty.
func (b *Browser) Text() string {
	text, _ := b.Try(`location.href + "\n" + document.body.innerText`)
	return text
}

// Await waits until Text has some words.
func (b *Browser) Await(words string) {
	b.T.Helper()
	rig.Eventually(b.T, func() error {
		if text := b.Text(); !strings.Contains(text, words) {
			return fmt.Errorf("the page lacks %q:\n%s", words, text)
		}
		return nil
	})
}

// AwaitGone waits until a page that has loaded lacks some words.
func (b *Browser) AwaitGone(words string) {
	b.T.Helper()
	rig.Eventually(b.T, func() error {
		if text := b.Text(); text == "" || strings.Contains(text, words) {
			return fmt.Errorf("the page has %q:\n%s", words, text)
		}
		return nil
	})
}

// Press waits for a button that shows a text and can be used, and clicks it.
func (b *Browser) Press(label string) {
	b.T.Helper()
	rig.Eventually(b.T, func() error {
		if _, err := b.Try(`[...document.querySelectorAll("button:enabled")].find(b => b.checkVisibility() && b.innerText.trim() === %s).click()`, label); err != nil {
			return fmt.Errorf("no button says %q (%w):\n%s", label, err, b.Text())
		}
		return nil
	})
}
