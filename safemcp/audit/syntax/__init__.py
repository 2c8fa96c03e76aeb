"""From bytes to trees and words, within limits. Nothing here judges anything."""
