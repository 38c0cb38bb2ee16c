//go:build linux

package browser

import (
	"fmt"
	"os"
	"path/filepath"

	cdpbrowser "github.com/chromedp/cdproto/browser"
	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/berth/berth/tests/internal/rig"
)

// flaws lists what is wrong with any page of the console.
const flaws = `[
	document.documentElement.scrollWidth > innerWidth && "it scrolls sideways",
	[...document.querySelectorAll("input, select, textarea")].some(field => field.labels.length === 0) && "a field has no label",
	document.querySelectorAll("main h1").length !== 1 && "it has not one heading",
	/undefined|NaN|\[object/.test(document.querySelector("main").innerText.replace(document.querySelector("pre")?.innerText, "")) && "it shows a value that is missing",
	document.querySelector("main img, main script") && "text has become markup",
	performance.getEntriesByType("resource").some(entry => !entry.name.startsWith(location.origin + "/")) && "it loads something from elsewhere",
].filter(Boolean).join(", ")`

// Look checks the page on a phone in the dark and on a desk in the light. It saves both as pictures if BERTH_SCREENSHOTS
// names a directory.
func (b *Browser) Look(name string) {
	b.T.Helper()
	for _, view := range []struct {
		name, scheme string
		width        int64
	}{{"narrow", "dark", 360}, {"wide", "light", 1200}} {
		_, err := chromedp.Call(b.Context, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
			Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: view.scheme}},
		})
		rig.Check(b.T, err)
		b.Do(chromedp.EmulateViewport(view.width, 640))
		b.Eval(`new Promise(painted => requestAnimationFrame(() => requestAnimationFrame(painted)))`)
		if found := b.Eval(flaws); found != "" {
			b.T.Errorf("the %s page %s: %s:\n%s", view.name, name, found, b.Text())
		}
		if dir := os.Getenv("BERTH_SCREENSHOTS"); dir != "" {
			picture, err := chromedp.Run(b.Context, chromedp.FullScreenshot(100))
			rig.Check(b.T, err)
			rig.Check(b.T, os.WriteFile(filepath.Join(dir, fmt.Sprintf("%s-%s.png", name, view.name)), picture, 0o644))
		}
	}
}

// Fill replaces the text of a field.
func (b *Browser) Fill(field, text string) {
	b.T.Helper()
	selector := fmt.Sprintf("[name=%q]", field)
	b.Do(chromedp.WaitVisible(chromedp.CSS(selector)))
	b.Eval(`(field => { field.focus(); field.select(); document.execCommand("insertText", false, %s) })(document.querySelector(%s))`, text, selector)
}

// Enter types into whatever has the focus, and presses the enter key.
func (b *Browser) Enter(text string) {
	b.T.Helper()
	b.Do(chromedp.KeyEvent(text + kb.Enter))
}

// Download presses a button, and returns the path of the file of that name which it saves.
func (b *Browser) Download(label, name string) string {
	b.T.Helper()
	dir := b.T.TempDir()
	_, err := chromedp.CallBrowser(b.Context, cdpbrowser.SetDownloadBehavior, cdpbrowser.SetDownloadBehaviorParams{
		Behavior: cdpbrowser.SetDownloadBehaviorBehaviorAllow, DownloadPath: dir,
	})
	rig.Check(b.T, err)
	b.Press(label)
	path := filepath.Join(dir, name)
	rig.Eventually(b.T, func() error {
		if found, err := os.Stat(path); err != nil || found.Size() == 0 {
			return fmt.Errorf("%s was not saved:\n%s", name, b.Text())
		}
		return nil
	})
	return path
}
